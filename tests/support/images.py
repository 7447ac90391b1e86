"""A PNG decoder that needs only the standard library, and color predicates for its pixels."""

import struct
import zlib


class PngImage:
    """An 8-bit RGB or RGBA image. `rows` holds (r, g, b) tuples, top row first."""

    def __init__(self, data):
        assert data[:8] == b"\x89PNG\r\n\x1a\n"
        self.width, self.height, bit_depth, color_type = struct.unpack(">IIBB", data[16:26])
        assert bit_depth == 8
        channel_count = {2: 3, 6: 4}[color_type]
        compressed = b""
        offset = 8
        while offset < len(data):
            length, chunk_type = struct.unpack(">I4s", data[offset : offset + 8])
            if chunk_type == b"IDAT":
                compressed += data[offset + 8 : offset + 8 + length]
            offset += length + 12
        scanlines = zlib.decompress(compressed)
        stride = self.width * channel_count + 1
        self.rows = []
        row = bytearray(stride - 1)
        for offset in range(0, len(scanlines), stride):
            filtered_row = bytearray(scanlines[offset + 1 : offset + stride])
            row = unfilter_row(scanlines[offset], filtered_row, row, channel_count)
            self.rows.append(list(zip(row[::channel_count], row[1::channel_count], row[2::channel_count])))

    def get_pixel(self, x, y):
        """Return the color at `x` and `y`, which are fractions of the width and height from the top left."""
        return self.rows[int(y * self.height)][int(x * self.width)]

    @property
    def center_pixel(self):
        return self.get_pixel(0.5, 0.5)

    def measure_coverage(self, predicate):
        """Return the fraction of pixels that satisfy `predicate`."""
        return sum(predicate(pixel) for row in self.rows for pixel in row) / (self.width * self.height)

    def find_bounds(self, predicate, left=0, top=0, right=1, bottom=1):
        """Return (left, top, right, bottom), in pixels, of the pixels that satisfy `predicate`, or None.

        The other parameters limit the search region, as fractions of the width and height.
        """
        x_range = range(int(left * self.width), int(right * self.width))
        y_range = range(int(top * self.height), int(bottom * self.height))
        matches = [(x, y) for y in y_range for x in x_range if predicate(self.rows[y][x])]
        if not matches:
            return None
        xs, ys = zip(*matches)
        return min(xs), min(ys), max(xs) + 1, max(ys) + 1


def unfilter_row(filter_type, row, previous_row, channel_count):
    """Reverse the PNG filter `filter_type` on `row` in place, and return `row`."""
    if filter_type == 0:
        return row
    for index in range(len(row)):
        # As in the PNG specification, a is the byte to the left, b the one above, and c the one above a.
        if index >= channel_count:
            a, b, c = row[index - channel_count], previous_row[index], previous_row[index - channel_count]
        else:
            a, b, c = 0, previous_row[index], 0
        if filter_type == 4:
            pa, pb, pc = abs(b - c), abs(a - c), abs(a + b - 2 * c)
            predictor = a if pa <= pb and pa <= pc else b if pb <= pc else c
        else:
            predictor = (a, b, (a + b) // 2)[filter_type - 1]
        row[index] = (row[index] + predictor) & 255
    return row


def is_red(pixel):
    return pixel[0] > 1.4 * max(pixel[1:]) + 20


def is_green(pixel):
    return pixel[1] > 1.4 * max(pixel[0], pixel[2]) + 20


def is_blue(pixel):
    return pixel[2] > 1.4 * max(pixel[:2]) + 20


def is_magenta(pixel):
    return min(pixel[0], pixel[2]) > pixel[1] + 60


def is_white(pixel):
    return min(pixel) > 220
