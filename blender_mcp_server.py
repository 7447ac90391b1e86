#!/usr/bin/env python3
"""An MCP server for Blender, in one file that needs only Python 3.9 and its standard library. MIT license.

It translates tool calls into requests to the Blender Lab add-on's socket, or to a headless Blender that it starts.
The file has two halves. The Blender-side half is sent to Blender, which keeps it in memory and runs the calls. The
host half runs in this process.

How to audit this file
  Read the sections marked * below. Only they write or delete files, start processes, open sockets, use ctypes or call
  `exec`, and tests/unit/test_source_layout.py enforces that. Other sections can only call their functions, or have
  Blender write an image into a temporary directory. The agent's scripts are not restricted: they run with your
  permissions. Apart from those scripts, and the files that a call or an option names, the server uses only these:

  Files read, besides those written
    Blender's installation and your asset libraries; the files that the scene or an imported model refers to, and
      textures near that model; a managed Mac's policy for Claude Desktop
  Files written
    ~/.blender-mcp/recovery/    copies of unsaved work, a few seconds after an edit
    ~/.blender-mcp/history/     checkpoints: before the agent's first change to a file, and by blender_history
    ~/.blender-mcp/callers/     which .blend was open at the last `call` or `replay`
    ~/.blender-mcp/sessions/    the address, options and scene of each --session
    ~/.blender-mcp/assets/      downloads of blender_assets, blender_import and blender_generate
    ~/.blender-mcp/token        the bearer token, at the first --http
    ~/.blender-mcp/blender_mcp_server.py and ~/.blender-mcp/configs.json, by `install`
    the MCP client's config, and a backup beside it, by `install` and `uninstall`
    the open .blend, by blender_save, which packs painted images and rotates .blend1 backups as Save Versions says
    beside a .blend, temporarily: a hard link to its old content during a save, and a copy during a restore
    the temporary directory: the Blender-side half, images, and copies of the scene
  Processes started
    Blender with no window: for --headless and --session, and as a worker that renders, simulates physics, probes
      OpenGL, or reads the saved file for blender_history. A worker loads your add-ons if its parent did
    this file again, to serve a --session
  Sockets opened
    to the add-on (127.0.0.1:9876, or --host and --port), for each call
    to api.polyhaven.com and the file hosts that it names: search terms and asset ids, when a call names polyhaven
    to queue.fal.run and the file hosts that it names: the prompt or image, by blender_generate. Only the first
      receives FAL_KEY. BLENDER_MCP_POLYHAVEN and BLENDER_MCP_FAL replace these hosts, and --offline disables both
    listening: on --bind with --http, and on 127.0.0.1 with --session. Both require a token
    on Windows, a socket pair within each headless Blender
  Left in Blender's memory until it exits (none of it is stored in a .blend or in the preferences)
    the module blender_mcp_half_<checksum>, and whatever the agent's scripts have defined
    handlers: depsgraph_update_pre, depsgraph_update_post, frame_change_post, save_post, load_post, undo_pre, undo_post,
      redo_pre and redo_post, which detect other people's edits and preserve painted pixels across an undo
    timers: one writes a recovery copy when it is due, one keeps unsaved images loaded for as long as there are any,
      and two run once after an edit, undo or load, to read the resulting state
    the add-on's poll interval of 5 ms, until ten minutes after the last call (not with --stock-timer)

Sections, each of which uses only those above it
  Shared by both halves
    Protocol types        requests, responses, the @tool decorator, truncation
  * System access         file operations, loading the Blender-side half, child processes
  In Blender
  * Blender internals     private Blender and add-on interfaces: the undo stack, the cursor, the request socket
    Scene utilities       name lookup, paths, modes, temporary data, serialization of datablocks
    Change tracking       which datablocks changed and who changed them; the state of each client and call
  * Scene copies          verified .blend writes, checkpoints, recovery copies
    Transactions          restore points, undo steps, verified rollback
    Scene queries         evaluated geometry; blender_bounds, blender_state
    Persistence           blender_save, blender_undo, blender_history
    Geometry analysis     rasterization, distance, intersection and topology kernels; blender_check
    Preview rendering     cameras, renderers, annotations; blender_look
    Diagnostics           blender_api, and hints for errors
    Script analysis       whether a script is read-only, from its syntax tree
    Script hooks          up-to-date transforms, operator guards, warnings about silent mistakes
  * Script execution      namespaces, interrupts; blender_exec
    Final rendering       the worker that renders to files
    Import                model files, HDRIs, textures, local asset libraries
  * RPC server            request dispatch, over the add-on's socket or a pipe
  On the host
  * Blender connections   the add-on's socket, and the headless Blender's pipes
    Job scheduler         tool schemas, recordings, the job queue; blender_job, blender_render
  * Network services      downloads; blender_assets, blender_import, blender_generate
  * MCP server            the protocol, stdio and HTTP, sessions' transport
    Installation and CLI  options, sessions, install, doctor, call, replay
"""

from __future__ import annotations

import base64
import contextlib
import enum
import functools
import glob
import io
import itertools
import json
import math
import os
import queue
import re
import select
import socket
import sys
import threading
import time
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from typing import (
    IO,
    TYPE_CHECKING,
    Annotated,
    Any,
    AnyStr,
    Literal,
    NamedTuple,
    NoReturn,
    Optional,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

if TYPE_CHECKING or __name__.startswith("blender_mcp_half_"):  # the module's name inside Blender
    import _thread
    import ast
    import builtins
    import copyreg
    import ctypes
    import dis
    import fnmatch
    import gc
    import hashlib
    import heapq
    import importlib.machinery
    import importlib.util
    import linecache
    import operator
    import pickle
    import shutil
    import signal
    import struct
    import subprocess
    import tempfile
    import traceback
    import types
    import urllib.parse
    import warnings as python_warnings
    import weakref

    import bpy  # isort: skip (the modules below exist only once bpy is loaded)
    import addon_utils
    import blf
    import bmesh
    import gpu
    import imbuf
    import mathutils
    import numpy as np
    from bpy.types import Object
    from mathutils.bvhtree import BVHTree

if TYPE_CHECKING:
    import argparse
    import http.client
    import socketserver
    import urllib.request
    from email.message import Message
    from typing import Concatenate, ParamSpec

    from numpy.typing import NDArray

    Array = NDArray[Any]
    Arguments = ParamSpec("Arguments")

VERSION = "2.0.0"
SCRIPT = "blender_mcp_server.py"
DATA_DIRECTORY = os.path.join(os.path.expanduser("~"), ".blender-mcp")
MAX_MESSAGE_BYTES = 8 * 2**20  # in one request or script
MAX_NESTING_DEPTH = 64  # of a request or result
MAX_RESPONSE_CHARS = 24_000
MAX_IMAGE_BYTES = 690_000  # of PNG data, so that the whole response stays under 1 MB
MAX_TRIANGLES = 5_000_000  # in one object that is compared with others, or in one view that is analyzed


# ======================================== Protocol types ========================================
# The types and pure functions that both halves share. The host sends an RpcRequest, and Blender returns an RpcResponse.
# A tool receives its call context, returns a ToolResult, and fails by raising ToolError.

# ---------------------------------------- Requests and responses ----------------------------------------

Json = dict[str, Any]
Rna = Any  # a Blender struct or collection whose type is known only at run time
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
ItemT = TypeVar("ItemT")
ObjectPatterns = Annotated[Sequence[str], "Names or globs; Parent/* follows parenting"]
CollectionPatterns = Annotated[Sequence[str], "Collection names or globs"]
OptionalFrame = Annotated[Optional[float], "Default: the current frame"]
FrameRanges = Annotated[Sequence[str], 'Frames or ranges, such as ["1", "10-20"]']
CANCELLED_BEFORE_START = "The call was cancelled before it started. Nothing ran."


class Outcome(str, enum.Enum):
    OK = "ok"
    FAILED = "failed"  # the scene is unchanged
    EXISTS = "exists"  # failed, because a file would have been overwritten
    UNREADABLE = "unreadable"  # failed, because Blender could not import a file
    PARTIAL = "partial"  # failed, and its changes were kept as requested
    UNREPEATABLE = "unrepeatable"  # failed, and left changes that a replay would not reproduce


class ToolError(Exception):
    """A failure that the client can act on. Its message is the whole response."""

    def __init__(self, text: str, outcome: Outcome = Outcome.FAILED) -> None:
        super().__init__(text)
        self.outcome = outcome


class ToolResult(NamedTuple):
    fields: Json
    image: str = ""  # a PNG file in base64
    warnings: Sequence[str] = ()


class BlenderIdentity(NamedTuple):
    """Identifies a Blender process and its open file."""

    instance_id: str
    load_count: int  # the number of files that it has opened
    filepath: str
    has_unsaved_changes: bool
    recovery_directory: str


class RpcRequest(NamedTuple):
    operation: str
    arguments: Json
    client_id: str
    known_identity: BlenderIdentity | None  # the latest that the client had received when it sent the call
    is_traced: bool = False  # the call is recorded or replayed, so the response needs a CallTrace
    working_directory: str = ""  # the client's, if it differs from Blender's
    recorded_filepath: str | None = None  # in a replay: the open file that the recorded call could have saved, or ""

    @staticmethod
    def from_json(values: Sequence[Any]) -> RpcRequest:
        request = RpcRequest(*values)
        identity = BlenderIdentity(*request.known_identity) if request.known_identity else None
        return request._replace(known_identity=identity)


class CallTrace(NamedTuple):
    """What a recording stores about a call, in addition to its arguments."""

    fingerprint_before: str  # from `compute_scene_fingerprint`
    fingerprint_after: str
    filepath: str  # the open file after the call
    script_source: str  # of a script that was passed by path
    has_external_edits: bool  # since the client's previous call


class RpcResponse(NamedTuple):
    """The outcome of a call: a `result`, or else an `error` message."""

    result: ToolResult
    error: str = ""
    outcome: Outcome = Outcome.OK
    known_identity: BlenderIdentity | None = None  # what this response tells the client about the open file
    trace: CallTrace | None = None
    pending_job_id: str = ""  # the job in which the call continues
    pushed_undo_step: bool = False  # which blender_undo would revert

    @staticmethod
    def from_error(error: ToolError | str) -> RpcResponse:
        outcome = error.outcome if isinstance(error, ToolError) else Outcome.FAILED
        return RpcResponse(ToolResult({}), str(error), outcome)

    @staticmethod
    def from_json(values: Sequence[Any]) -> RpcResponse:
        result, error, outcome, identity, trace, *other_fields = values
        identity = BlenderIdentity(*identity) if identity else None
        trace = CallTrace(*trace) if trace else None
        return RpcResponse(ToolResult(*result), error, Outcome(outcome), identity, trace, *other_fields)

    def to_text(self) -> str:
        return self.error or to_compact_json(self.result.fields | omit_empty(warnings=list(self.result.warnings)))


def append_warning(response: RpcResponse, warning: str) -> RpcResponse:
    if response.error:
        return response._replace(error=f"{response.error}\n{warning}")
    return response._replace(result=response.result._replace(warnings=[*response.result.warnings, warning]))


# ---------------------------------------- Tool registry ----------------------------------------


class ExecutionTarget(enum.Enum):
    BLENDER = enum.auto()
    HOST = enum.auto()  # the server process; the tool sends its own requests to Blender
    HOST_IMMEDIATE = enum.auto()  # the server process, bypassing the job queue


class OperationSpec(NamedTuple):
    """A Blender-side function that an RpcRequest can name."""

    handler: Callable[..., ToolResult]
    is_mutating: bool  # it may modify the scene or files
    truncation_hint: str  # tells the client how to get truncated data; if empty, the result is never truncated


class ToolSpec(NamedTuple):
    position: int  # in the tool list
    title: str
    handler: Callable[..., Any]
    target: ExecutionTarget
    is_mutating: bool
    is_read_only_safe: bool  # it is listed with --read-only
    is_open_world: bool
    required_env_var: str  # if not empty, the tool is listed only when this variable is set


OPERATIONS: dict[str, OperationSpec] = {}
TOOLS: dict[str, ToolSpec] = {}


def operation(is_mutating: bool = False, truncation_hint: str = "") -> Callable[[FunctionT], FunctionT]:
    """Return a decorator that registers a Blender-side function, so that host-side tools can call it."""

    def register_operation(handler: FunctionT) -> FunctionT:
        OPERATIONS[handler.__name__] = OperationSpec(handler, is_mutating, truncation_hint)
        return handler

    return register_operation


def tool(
    position: int,
    title: str,
    *,
    target: ExecutionTarget = ExecutionTarget.BLENDER,
    is_mutating: bool = False,
    is_open_world: bool = False,
    required_env_var: str = "",
    truncation_hint: str = "Name fewer objects at a time for the rest.",
) -> Callable[[FunctionT], FunctionT]:
    """Return a decorator that registers a tool. Clients see its name, docstring and keyword-only parameters."""

    def register_tool(handler: FunctionT) -> FunctionT:
        # The only effect of an immediate tool is to cancel a job that another tool has started.
        is_read_only_safe = not is_mutating or target is ExecutionTarget.HOST_IMMEDIATE
        TOOLS[handler.__name__] = ToolSpec(
            position, title, handler, target, is_mutating, is_read_only_safe, is_open_world, required_env_var
        )
        if target is ExecutionTarget.BLENDER:
            operation(is_mutating, truncation_hint)(handler)
        return handler

    return register_tool


# ---------------------------------------- Value helpers ----------------------------------------

OMITTABLE_TYPES = (type(None), str, list, dict)


def omit_empty(**fields: Any) -> Json:
    """Return `fields` without None and empty strings, lists and dicts. Zero and False are retained."""
    return {name: value for name, value in fields.items() if value or not isinstance(value, OMITTABLE_TYPES)}


def to_compact_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def round_float32(number: float) -> float:
    """Round `number` to 7 significant digits, the precision of a float32."""
    return float(f"{number:.7g}")


def deduplicate(items: Iterable[ItemT]) -> list[ItemT]:
    return list(dict.fromkeys(items))


def evict_oldest_entries(cache: dict[Any, Any], max_count: int) -> None:
    """Delete the earliest inserted entries of `cache` until at most `max_count` remain."""
    while len(cache) > max_count:
        del cache[next(iter(cache))]


def check_range(name: str, value: float, minimum: float, maximum: float, unit: str = "") -> None:
    """Raise ToolError unless the argument `name` has a `value` from `minimum` to `maximum`, inclusive."""
    if not minimum <= value <= maximum:
        valid_range = f"between {minimum:,} and {maximum:,} {unit}".strip()
        raise ToolError(f"Nothing ran: `{name}` must be {valid_range}, got {value}.")


def find_close_matches(word: str, choices: Iterable[str], count: int = 5, threshold: float = 0.0) -> list[str]:
    """Return up to `count` of `choices` whose similarity to `word` is at least `threshold`, most similar first.

    Similarity is difflib's ratio, plus 0.4 if one string contains the other. A fast upper bound preselects candidates.
    """
    from difflib import SequenceMatcher

    word = word.lower()[:100]
    matcher = SequenceMatcher(None, b=word)

    def compute_similarity(choice: str, exact: bool) -> float:
        text = choice.lower()
        matcher.set_seq1(text)
        ratio = matcher.ratio() if exact else matcher.quick_ratio()
        is_substring = min(len(word), len(text)) > 2 and (word in text or text in word)
        return ratio + 0.4 if is_substring else ratio

    candidates = sorted(deduplicate(choices), key=lambda choice: -compute_similarity(choice, exact=False))[:200]
    best_matches = sorted(candidates, key=lambda choice: -compute_similarity(choice, exact=True))[:count]
    return [choice for choice in best_matches if compute_similarity(choice, exact=True) >= threshold]


# ---------------------------------------- Message formatting and truncation ----------------------------------------
# A response has at most MAX_RESPONSE_CHARS. Its field `cut` counts what was omitted, and says how to get it.


def truncate_middle(text: str, max_chars: int) -> str:
    """Shorten `text` to `max_chars` by replacing its middle with a marker. A log's start and end matter most."""
    if len(text) <= max_chars:
        return text
    end_length = max(max_chars - 50, 0) // 2
    return f"{text[:end_length]}\n[{len(text) - 2 * end_length} characters cut]\n{text[len(text) - end_length :]}"


def quote_value(value: object, max_chars: int = 80) -> str:
    """Return `repr(value)` for an error message, with at most `max_chars` characters."""
    text = repr(value)
    return text if len(text) <= max_chars else text[: max_chars - 3] + "..."


def summarize_names(names: Sequence[str], max_count: int = 3) -> str:
    """Return the first `max_count` of `names`, quoted, and the count of the others."""
    remainder = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(map(repr, names[:max_count])) + remainder


def describe_filepath(path: str) -> str:
    """Return the `path` of an open .blend file for a message. An empty `path` means that the file was never saved."""
    return path or "an untitled scene"


def format_error(error: BaseException, max_chars: int) -> str:
    try:
        return truncate_middle(f"{type(error).__name__}: {error}".strip(), max_chars)
    except Exception:  # `__str__` of an exception that a script defines may raise
        return type(error).__name__


class ResponseTruncator:
    """Truncates the values of one response, and counts the omitted items by path. `max_chars` is a length as JSON."""

    MAX_REPORTED_PATHS = 8
    MAX_RECORD_FIELDS = 24  # a larger dict is a table, which loses whole entries as a list does
    MIN_FIELD_CHARS = 60  # enough for the marker of `truncate_middle`

    def __init__(self) -> None:
        self.counts: dict[str, tuple[int, int]] = {}  # the shown and total item counts, by path

    def record_truncation(self, path: str, shown_count: int, total_count: int) -> None:
        if shown_count < total_count and (path in self.counts or len(self.counts) < self.MAX_REPORTED_PATHS):
            _, previous_total = self.counts.get(path, (0, 0))
            self.counts[path] = shown_count, max(total_count, previous_total)

    def take_first(self, items: Sequence[ItemT], count: int, path: str) -> list[ItemT]:
        """Return the first `count` of `items`, and record any truncation under `path`."""
        self.record_truncation(path, count, len(items))
        return list(items[:count])

    def truncate(self, value: Any, max_chars: int, path: str = "") -> Any:
        """Return the JSON `value` shortened to `max_chars`, and record any truncation under `path`."""
        if not isinstance(value, (str, list, dict)) or len(to_compact_json(value)) <= max_chars:
            return value
        truncated: str | list[Any] | Json
        if isinstance(value, str):
            truncated = self.truncate_text(value, max_chars)
        elif isinstance(value, list):
            truncated = take_within_length(value, max_chars)
            if value and not truncated:
                truncated = [self.truncate(value[0], max_chars - 2, f"{path}[0]")]
        elif len(value) <= self.MAX_RECORD_FIELDS:
            truncated = self.truncate_record(value, max_chars, path)
        else:
            truncated = dict(take_within_length(list(value.items()), max_chars))
        self.record_truncation(path, len(truncated), len(value))
        return truncated

    def truncate_text(self, text: str, max_chars: int) -> str:
        """Apply `truncate_middle` so that the result fits in `max_chars` after JSON escaping."""
        length = len(text) * max_chars // len(to_compact_json(text))
        # The estimate is too high if escape sequences are concentrated at the ends.
        while len(to_compact_json(truncate_middle(text, length))) > max(max_chars, self.MIN_FIELD_CHARS):
            length = length * 3 // 4
        return truncate_middle(text, length)

    def truncate_record(self, record: Json, max_chars: int, path: str) -> Json:
        """Keep the small fields of `record` whole, and divide the rest of `max_chars` among the large ones."""
        lengths = {key: len(to_compact_json(value)) for key, value in record.items()}
        fields = {}
        for index, key in enumerate(sorted(record, key=lengths.__getitem__)):
            field_chars = max_chars // (len(record) - index) - len(to_compact_json(key)) - 2
            if field_chars >= min(self.MIN_FIELD_CHARS, lengths[key]):
                fields[key] = self.truncate(record[key], field_chars, f"{path}.{key}".lstrip("."))
                max_chars -= len(to_compact_json({key: fields[key]}))
        return {key: fields[key] for key in record if key in fields}

    def finalize_result(self, result: ToolResult, truncation_hint: str) -> ToolResult:
        """Return `result` as valid JSON within MAX_RESPONSE_CHARS. Any truncation adds `cut` with `truncation_hint`."""
        # JSON has no NaN or infinity, which a corrupt mesh or transform can contain.
        fields = json.loads(json.dumps(result.fields), parse_constant=lambda constant: str(float(constant)))
        warnings = self.truncate(deduplicate(result.warnings), 4000, "warnings")
        fields = self.truncate(fields, MAX_RESPONSE_CHARS - 1800 - len(to_compact_json(warnings)))
        if self.counts:
            counts = {path[-80:]: f"{shown} of {total} shown" for path, (shown, total) in self.counts.items()}
            fields["cut"] = {**counts, "rest": truncation_hint}
        return ToolResult(fields, result.image, warnings)


def take_within_length(items: list[ItemT], max_chars: int) -> list[ItemT]:
    """Return the longest prefix of `items` whose JSON array fits in `max_chars`."""
    end_offsets = itertools.accumulate(len(to_compact_json(item)) + 1 for item in items)
    return items[: sum(1 for _ in itertools.takewhile(lambda offset: offset < max_chars, end_offsets))]


# ======================================== System access (audit) ========================================
# The file operations and child processes that both halves use. `remove_path` deletes only within our own directories.
# The functions that write accept any path. Outside the audit sections, they get a path elsewhere only for a render's
# output, --record, `bundle`, and the MCP client's config.

# ---------------------------------------- Files ----------------------------------------

TEMPORARY_DIRECTORIES: set[str] = set()  # created by this process, and not yet removed


def is_in_data_directory(path: str) -> bool:
    return os.path.abspath(path).startswith(os.path.abspath(DATA_DIRECTORY) + os.sep)


def create_directory(path: str) -> None:
    """Create `path` and its parents. Within DATA_DIRECTORY, only the owner has access."""
    if is_in_data_directory(path):
        os.makedirs(DATA_DIRECTORY, 0o700, exist_ok=True)
        os.makedirs(path, 0o700, exist_ok=True)
    else:
        os.makedirs(path, exist_ok=True)


def create_temporary_directory(parent: str | None = None, prefix: str | None = None) -> str:
    """Create a directory in `parent`, or else in the system's temporary directory. `remove_path` accepts it."""
    import tempfile

    path = tempfile.mkdtemp(prefix=prefix, dir=parent)
    TEMPORARY_DIRECTORIES.add(path)
    return path


@contextlib.contextmanager
def temporary_directory(parent: str | None = None) -> Iterator[str]:
    path = create_temporary_directory(parent)
    try:
        yield path
    finally:
        remove_path(path)


def remove_path(path: str) -> None:
    """Delete a temporary directory of ours, or a file or directory within DATA_DIRECTORY, if it exists."""
    import shutil

    if path not in TEMPORARY_DIRECTORIES and not is_in_data_directory(path):
        raise PermissionError(f"{path} was not deleted: it is outside {DATA_DIRECTORY} and our temporary directories")
    TEMPORARY_DIRECTORIES.discard(path)
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


def measure_disk_usage(path: str) -> int:
    """Return the size in bytes of a file, or of all files in a directory."""
    if not os.path.isdir(path):
        return os.path.getsize(path)
    return sum(os.path.getsize(os.path.join(root, name)) for root, _, names in os.walk(path) for name in names)


def evict_paths(paths: Sequence[str], max_count: float, max_bytes: int, protected: Container[str]) -> None:
    """Delete the `paths` that exceed `max_count` or `max_bytes`, except `protected` ones. Earlier paths rank higher."""
    total_bytes = 0
    count = 0
    for path in sorted(paths, key=lambda path: path not in protected):
        with contextlib.suppress(OSError):  # another process may be evicting or using it
            size = measure_disk_usage(path)
            if path in protected or (count < max_count and total_bytes + size <= max_bytes):
                total_bytes += size
                count += 1
            else:
                remove_path(path)


@contextlib.contextmanager
def open_atomic(path: str) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` in one step, unless the block raises.

    A new file is readable by its owner alone. An existing file keeps its permissions, and a symbolic link its target.
    """
    import shutil
    import tempfile

    create_directory(os.path.dirname(path))
    path = os.path.realpath(path)
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)  # differs for a symbolic link
    descriptor, draft_path = tempfile.mkstemp(".new", dir=os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        if os.path.exists(path):
            shutil.copymode(path, draft_path)
        os.replace(draft_path, path)
    finally:
        with contextlib.suppress(FileNotFoundError):  # it has replaced `path`
            os.remove(draft_path)


def write_file(path: str, data: bytes) -> None:
    with open_atomic(path) as file:
        file.write(data)


def write_json_file(path: str, value: object) -> None:
    write_file(path, json.dumps(value).encode())


def read_json_file(path: str) -> Any:
    """Return the JSON value in `path`, or None if the file is missing or is not valid JSON."""
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except (FileNotFoundError, ValueError):
        return None


def write_unique_file(directory: str | None, prefix: str, suffix: str, data: bytes) -> str:
    """Write `data` under an unused name in `directory`, or else in the temporary directory, and return the path."""
    import tempfile

    if directory:
        create_directory(directory)
    with tempfile.NamedTemporaryFile(prefix=prefix, suffix=suffix, dir=directory, delete=False) as file:
        file.write(data)
    return file.name


def open_for_append(path: str) -> IO[bytes]:
    """Open or create `path`, unbuffered, so that each line is one write."""
    create_directory(os.path.dirname(path))
    return open(path, "a+b", buffering=0)


def move_rendered_file(draft_path: str, path: str) -> str:
    """Move a finished render to the `path` that the call named, following a symbolic link. Return the real path."""
    import shutil

    return shutil.move(draft_path, os.path.realpath(path))


def try_lock_file(path: str) -> IO[bytes] | None:
    """Return `path` opened with an exclusive lock that lasts until it is closed, or None if another process has it."""
    file = open_for_append(path)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        return None
    return file


def write_log(text: str) -> None:
    """Write to descriptor 2 directly: Python aborts at exit if one of our threads holds the lock of sys.stderr."""
    with contextlib.suppress(OSError):  # the reader has closed the pipe
        os.write(2, f"blender-mcp: {text}\n".encode(errors="replace"))


# ---------------------------------------- Loading this half into Blender ----------------------------------------
# The Blender-side half becomes one module in Blender, named after the checksum of its source. Arguments are sent as
# JSON data. `load_and_call` is sent as source text with every request, which should fit in 4096 bytes, so it is
# documented here: it calls `function` of the module `name`, which it first loads, if necessary, from `text`, from the
# file `path` or, with `uploaded`, from stored parts. It returns the kind "absent" if the checksum does not match.

BLENDER_SIDE_SOURCE = ""  # the source text of the Blender-side half


def load_and_call(
    name: str, function: str, argument: str, text: str = "", path: str = "", uploaded: str = ""
) -> object:
    import sys

    if name not in sys.modules:
        import base64
        import bz2
        import os
        import pathlib
        import types
        import zlib

        source = pathlib.Path(path).read_bytes() if os.access(path, os.R_OK) else text.encode()
        if uploaded:
            source = bz2.decompress(base64.b64decode("".join(vars(sys).pop(name, {}).values())))
        if not name.endswith(f"{zlib.crc32(source):08x}"):
            return {"kind": "absent"}
        module = types.ModuleType(name)
        exec(compile(source, "blender_mcp_server.py", "exec"), vars(module))
        vars(module).update(BLENDER_SIDE_SOURCE=source.decode())
        sys.modules[name] = module
    return getattr(sys.modules[name], function)(argument)


def store_source_part(name: str, offset: int, part: str) -> object:
    """Store one `part` of the compressed source, which as a whole exceeds the add-on's request limit."""
    import sys

    vars(sys).setdefault(name, {})[offset] = part
    return {"kind": "ready"}


@functools.cache
def get_function_source(function: Callable[..., object]) -> str:
    """Return the source text of a top-level `function` of the Blender-side half."""
    start = BLENDER_SIDE_SOURCE.index(f"\ndef {function.__name__}(")
    return BLENDER_SIDE_SOURCE[start : BLENDER_SIDE_SOURCE.index("\n\n\n", start)]


@functools.cache
def get_module_name() -> str:
    return f"blender_mcp_half_{zlib.crc32(BLENDER_SIDE_SOURCE.encode()):08x}"


def build_call_code(function: Callable[[str], object], argument: object, **source_options: str) -> str:
    """Return code that calls the Blender-side `function` with `argument`. `source_options` go to `load_and_call`."""
    arguments = get_module_name(), function.__name__, json.dumps(argument)
    return f"{get_function_source(load_and_call)}\nresult = load_and_call(*{arguments!r}, **{source_options!r})"


# ---------------------------------------- Child processes ----------------------------------------
# A child Blender runs one function of this half, and answers with a ChildMessage per line of its standard output: any
# number of intermediate messages, and then a final one. A child that exits without the final message has crashed.

MESSAGE_PREFIX = b"blender-mcp-message "  # distinguishes a message from Blender's startup output
EntryPoint = Callable[[str], object]  # takes its argument as JSON text


class ChildMessage(NamedTuple):
    response: RpcResponse
    is_final: bool


def parse_child_message(line: bytes) -> ChildMessage | None:
    """Return the message in one `line` of a child's output, or None for any other line."""
    if not (line.startswith(MESSAGE_PREFIX) and line.endswith(b"\n")):
        return None
    response, is_final = json.loads(line.removeprefix(MESSAGE_PREFIX))
    return ChildMessage(RpcResponse.from_json(response), is_final)


class ParentChannel:
    """A child Blender's standard input and output, on descriptors that scripts and Blender's own output do not use."""

    def __init__(self) -> None:
        self.input = io.FileIO(os.dup(0))
        self.output = open(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def send_response(self, response: RpcResponse, is_final: bool = False) -> None:
        with contextlib.suppress(OSError):  # the parent has exited, and the watchdog ends this process
            self.output.write(b"\n" + MESSAGE_PREFIX + json.dumps(ChildMessage(response, is_final)).encode() + b"\n")
            self.output.flush()

    def send_update(self, **fields: Any) -> None:
        self.send_response(RpcResponse(ToolResult(fields)))


def start_exit_watchdog(wait_for_parent_exit: Callable[[], object], delay_seconds: float = 0) -> None:
    """End this process `delay_seconds` after `wait_for_parent_exit` returns, whatever the main thread is doing."""

    def wait_and_exit() -> None:
        wait_for_parent_exit()
        time.sleep(delay_seconds)
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def child_entry_point(main: Callable[[ParentChannel, Any], ToolResult]) -> EntryPoint:
    """Mark the function that a child Blender runs. Its result or its exception becomes the final message."""

    @functools.wraps(main)
    def run_and_exit(argument_json: str) -> NoReturn:
        parent = ParentChannel()
        try:
            response = RpcResponse(main(parent, json.loads(argument_json)))
        except ToolError as error:
            response = RpcResponse.from_error(error)
        except BaseException as error:
            response = RpcResponse.from_error(format_error(error, 1000))
        parent.send_response(response, is_final=True)
        if os.path.basename(os.path.normpath(bpy.app.tempdir)).startswith("blender_"):  # this process's own
            shutil.rmtree(bpy.app.tempdir, ignore_errors=True)
        os._exit(0)  # bpy 4.5 can hang while Python shuts down

    return run_and_exit


def worker_entry_point(main: Callable[[ParentChannel, Any], ToolResult]) -> EntryPoint:
    """As `child_entry_point`, for a Worker. It receives no further input, and exits as soon as its parent has."""

    @functools.wraps(main)
    def run_with_watchdog(parent: ParentChannel, argument: Any) -> ToolResult:
        start_exit_watchdog(lambda: parent.input.read(1))
        return main(parent, argument)

    return child_entry_point(run_with_watchdog)


def start_blender_process(
    executable: str,
    flags: Sequence[str],
    entry_point: EntryPoint,
    argument: object,
    output_file: IO[bytes] | None = None,
) -> subprocess.Popen[bytes]:
    """Start Blender, or a Python that has bpy, with no window, and send it its program on standard input.

    Standard output goes to `output_file`. Without one, standard output and standard error are pipes.
    """
    import subprocess

    bootstrap = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()), {})"
    if "python" in os.path.basename(executable).lower():
        command = [executable, "-c", bootstrap]
    else:
        command = [executable, "--background", *flags, "--python-exit-code", "1", "--python-expr", bootstrap]
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=output_file or subprocess.PIPE,
        stderr=subprocess.DEVNULL if output_file else subprocess.PIPE,
        env={name: value for name, value in os.environ.items() if name not in ("FAL_KEY", "BLENDER_MCP_TOKEN")},
        start_new_session=True,
    )
    send_line(process, json.dumps(build_call_code(entry_point, argument, text=BLENDER_SIDE_SOURCE)))
    return process


def send_line(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin
    with contextlib.suppress(OSError, ValueError):  # the process has exited, which its missing final message reports
        process.stdin.write(line.encode() + b"\n")
        process.stdin.flush()


def start_detached_server(arguments: Sequence[str]) -> None:
    """Run this file with the command-line `arguments`, in a process that outlives this one."""
    import subprocess

    subprocess.Popen(
        [sys.executable, os.path.abspath(__file__), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
    )


class Worker:
    """A child Blender that this Blender starts for one task, and a temporary `directory` for that task's files.

    Its output is a file: a pipe would block it between polls, and a reader thread can crash Blender 4.5.
    """

    def __init__(self) -> None:
        self.directory = create_temporary_directory(bpy.app.tempdir)
        self.output_path = os.path.join(self.directory, "output.log")
        self.process: subprocess.Popen[bytes] | None = None
        self.read_offset = 0
        self.final_response: RpcResponse | None = None

    def start(self, entry_point: EntryPoint, argument: object) -> None:
        flags = ["--factory-startup"] if bpy.app.factory_startup else []
        executable = bpy.app.binary_path or sys.executable
        with open_for_append(self.output_path) as output_file:
            self.process = start_blender_process(executable, flags, entry_point, argument, output_file)

    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def read_updates(self) -> list[Json]:
        """Return the fields of the intermediate messages since the last call, and store the final one."""
        updates = []
        with open(self.output_path, "rb") as file:
            file.seek(self.read_offset)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                self.read_offset += len(line)
                message = parse_child_message(line)
                if message and message.is_final:
                    self.final_response = message.response
                elif message:
                    updates.append(message.response.result.fields)
        return updates

    def get_response(self) -> RpcResponse:
        """Return the final response of a worker that has exited."""
        self.read_updates()
        return self.final_response or RpcResponse.from_error("The worker Blender crashed.")

    def run(self, entry_point: EntryPoint, argument: object, check_cancelled: Callable[[], None]) -> RpcResponse:
        """Start the worker, and return its final response. `check_cancelled` is polled, and raises to stop waiting."""
        self.start(entry_point, argument)
        while self.is_running():
            check_cancelled()
            time.sleep(0.02)
        return self.get_response()

    def kill(self) -> None:
        if self.process:
            with self.process:  # closes its pipe, and waits for it
                self.process.kill()

    def close(self) -> None:
        self.kill()
        remove_path(self.directory)


# ======================================== Blender internals (audit) ========================================
# Every use of private interfaces of Blender and the add-on. Each hook may be missing: `describe_missing_hooks` states
# the consequence, `doctor` prints it, and only a call that needs the hook is refused or gets a warning.

OPERATOR_LOOKUP_NAME = "_bpy_ops_submodule__getattr__"  # every lookup of an operator calls this function of bpy.ops
WM_CURSOR_TEXT_EDIT = 2  # from Blender's enumeration of cursors


def get_operator_lookup() -> Callable[[str, str], Any] | None:
    return vars(bpy.ops).get(OPERATOR_LOOKUP_NAME)


# This function is sent as source text, so it must be short and self-contained. It returns False if the add-on has no
# such setting, or if the setting has another signature.
def shorten_addon_poll_interval() -> bool:
    """Make the add-on poll every 5 ms until 600 s after the last call. No preference is changed."""
    import contextlib
    import sys

    for name, module in list(sys.modules.items()):
        if name.endswith(".mcp_to_blender_server"):
            with contextlib.suppress(AttributeError, TypeError):
                module.timer_internal_vars_calc(active=0.005, idle_delay=600.0)
                return True
    return False


def find_request_socket() -> socket.socket | None:
    """Return the connection of the running request, from the local variables of the add-on's stack frames."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is not globals() and frame.f_locals is not frame.f_globals:
            for value in list(frame.f_locals.values()):
                for candidate in (value, getattr(value, "conn", None)):
                    with contextlib.suppress(OSError):  # a listening socket has no peer
                        if isinstance(candidate, socket.socket) and candidate.getpeername():
                            return candidate
    return None


def capture_native_stdout(action: Callable[[], object]) -> str:
    """Call `action`, and return what Blender's C code writes to standard output during the call."""
    flush = load_c_library().fflush
    file = get_stdout_capture_file()
    file.seek(0)
    flush(None)
    original_stdout = os.dup(1)
    try:
        os.dup2(file.fileno(), 1)
        action()
        flush(None)
    finally:
        os.dup2(original_stdout, 1)
        os.close(original_stdout)
    length = file.tell()
    file.seek(0)
    return file.read(length).decode(errors="replace")


@functools.cache
def get_stdout_capture_file() -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0)


@functools.cache
def load_c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if os.name == "nt" else None)


class UndoStack(NamedTuple):
    """Blender's undo steps, oldest first. A step is a string of its address and name."""

    steps: list[str]
    active: str


def read_undo_stack() -> UndoStack | None:
    """Parse the output of `print_undo_steps`, since no API reads the undo stack. Return None if that fails."""
    window_manager: Rna = bpy.context.window_manager
    if bpy.app.background and not is_undo_initialized():
        return UndoStack([], "")
    try:
        output = capture_native_stdout(window_manager.print_undo_steps)
    except (AttributeError, OSError):
        return None
    rows = re.findall(r"^\[(.)...\] +\d+ (\{.*)$", output, re.MULTILINE)
    if not rows and "Undo 0 Steps" not in output:
        return None
    active_step = next((step for flag, step in rows if flag == "*"), "")
    return UndoStack([step for _, step in rows], active_step)


def is_undo_initialized() -> bool:
    """Return whether an undo stack exists. Headless, there is none until the first push, and printing it crashes."""
    operators: Rna = bpy.ops.ed
    return bool(operators.undo_history.poll() or operators.undo.poll() or operators.redo.poll())


def has_text_cursor(window: Rna) -> bool | None:
    """Return whether a text field in `window` has keyboard focus, or None if the window's struct is not recognized.

    The only sign is the modal cursor, which no API exposes. In the struct it follows the window's position and size.
    """
    struct_bytes = ctypes.string_at(window.as_pointer(), 256)
    position_and_size = struct.pack("4h", window.x, window.y, window.width, window.height)
    _, match, following_bytes = struct_bytes.partition(position_and_size)
    if not match or len(following_bytes) < 8:
        return None
    _state, _cursor, _last_cursor, modal_cursor = struct.unpack_from("4h", following_bytes)
    return bool(modal_cursor == WM_CURSOR_TEXT_EDIT)


def set_recovery_path(blend_path: str, original_path: str) -> None:
    """Store `original_path` in the uncompressed file `blend_path`, as an autosave does for Recover Auto Save."""
    path_offset = 80  # in the FileGlobal struct
    with open(blend_path, "r+b") as file:
        leading_bytes = file.read(2**21)
        block_header_size = 32 if leading_bytes[7:9].isdigit() else 24  # Blender 5 has the longer header
        match = re.search(rb"GLOB.{%d}[ \d]{4}" % (block_header_size - 4), leading_bytes, re.DOTALL)
        if match:
            file.seek(match.start() + block_header_size + path_offset)
            file.write(os.fsencode(original_path)[:1023] + b"\0")


def describe_missing_hooks(over_socket: bool) -> list[str]:
    """Return one message for each unavailable hook. `over_socket` says that the request came through the add-on."""
    messages = []
    if not get_operator_lookup():
        messages.append("Operators cannot be guarded in this Blender, so scripts that use bpy.ops are refused.")
    if read_undo_stack() is None:
        messages.append("The undo stack cannot be read, so each edit first writes a scene copy, which is slower.")
    window: Rna = bpy.context.window
    if not bpy.app.background and has_text_cursor(window) is None:
        messages.append("Text input cannot be detected, so an edit may run while the user is typing in a field.")
    if over_socket and not find_request_socket():
        messages.append("The add-on's connection cannot be monitored, so a call can time out but not be cancelled.")
    return messages


# ======================================== Scene utilities ========================================
# Lookups in the open file, temporary changes to it, and the serialization of Blender's data to plain values.

# ---------------------------------------- Scene access ----------------------------------------


def get_blend_data() -> Rna:
    return bpy.data


def get_scene() -> Rna:
    return bpy.context.scene


def get_view_layer() -> Rna:
    return bpy.context.view_layer


def get_windows() -> list[Rna]:
    window_manager: Rna = bpy.context.window_manager
    return list(window_manager.windows)


def get_preferences() -> Rna:
    return bpy.context.preferences


def update_view_layer() -> None:
    get_view_layer().update()


def find_3d_viewports(screen: Rna) -> list[tuple[Rna, Rna]]:
    """Return the area and main region of each 3D viewport on `screen`, largest first."""
    areas = [area for area in screen.areas if area.type == "VIEW_3D"]
    areas.sort(key=lambda area: -area.width * area.height)
    return [(area, region) for area in areas for region in area.regions if region.type == "WINDOW"]


def override_window_context(use_viewport: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Return a context override with a window and, if `use_viewport`, a 3D viewport, as operators require.

    The context of a timer has no area, and no window after a file has been opened.
    """
    context: Rna = bpy.context
    windows = [window for window in (context.window, *get_windows()) if window]
    members: Json = {"window": windows[0]} if windows else {}
    if use_viewport:
        viewports = [(window, *viewport) for window in windows for viewport in find_3d_viewports(window.screen)]
        if viewports:
            members = dict(zip(("window", "area", "region"), viewports[0]))
    override: contextlib.AbstractContextManager[Any] = context.temp_override(**members)
    return override


# Blender loads these automatically when the mode changes, and undo does not restore them.
TOOL_DATA_COLLECTIONS = ("brushes", "palettes")


@functools.cache
def get_data_collection_names() -> list[str]:
    """Return the names of the collections in bpy.data, except those of the user interface and tools."""
    excluded = ("all_ids", "screens", "window_managers", "workspaces", *TOOL_DATA_COLLECTIONS)
    names = [prop.identifier for prop in get_blend_data().bl_rna.properties if prop.type == "COLLECTION"]
    return [name for name in names if name not in excluded]


def iterate_datablocks() -> Iterator[Rna]:
    return itertools.chain.from_iterable(getattr(bpy.data, name) for name in get_data_collection_names())


def build_children_map() -> dict[Object, list[Object]]:
    """Return the children of every object, in one pass. `Object.children` scans the whole file on each access."""
    children = defaultdict(list)
    for obj in get_blend_data().objects:
        if obj.parent:
            children[obj.parent].append(obj)
    return children


def collect_subtree(root: Object, children: dict[Object, list[Object]]) -> list[Object]:
    """Return `root` and its descendants, breadth first. `children` is the result of `build_children_map`."""
    subtree = [root]
    for obj in subtree:
        subtree += children.get(obj, ())
    return subtree


def match_datablocks(pattern: str, data_collection: str) -> list[Rna]:
    """Return the members of `data_collection`, "objects" or "collections", that match `pattern`.

    An exact name takes precedence over a glob, and the current scene over the rest of the file.
    """
    file_members = getattr(bpy.data, data_collection)
    exact_match = file_members.get(pattern) if pattern.isprintable() else None
    if exact_match:
        return [exact_match]
    scene = get_scene()
    is_object_pattern = data_collection == "objects"
    scene_members = scene.objects if is_object_pattern else [scene.collection, *scene.collection.children_recursive]
    scopes = [{member.name_full: member for member in members} for members in (scene_members, file_members)]
    for scope in scopes:
        if pattern in scope:
            return [scope[pattern]]
    for scope in scopes:
        matches = [member for name, member in scope.items() if fnmatch.fnmatchcase(name, pattern)]
        if matches:
            return matches
    return match_descendants(pattern) if is_object_pattern and 0 < pattern.count("/") < 20 else []


def match_descendants(path_pattern: str) -> list[Object]:
    """Return the descendants, at any depth, that match a `path_pattern` such as "Car/Wheel*"."""
    parent_pattern, _, pattern = path_pattern.rpartition("/")
    children = build_children_map()
    roots = match_datablocks(parent_pattern, "objects")
    descendants = [obj for root in roots for obj in collect_subtree(root, children)[1:]]
    return [obj for obj in descendants if obj.name == pattern or fnmatch.fnmatchcase(obj.name, pattern)]


def resolve_datablocks(patterns: Sequence[str], data_collection: str) -> list[Rna]:
    """Return the members of `data_collection` that match `patterns`. Raise ToolError if a pattern has no match."""
    datablocks = []
    for pattern in patterns:
        matches = match_datablocks(pattern, data_collection)
        if not matches:
            close_names = find_close_matches(pattern, getattr(bpy.data, data_collection).keys())
            raise ToolError(
                f"Nothing ran: no {data_collection.removesuffix('s')} matches {quote_value(pattern)}. "
                f"Nearest names: {summarize_names(close_names, 5) or 'there are none'}."
            )
        datablocks += matches
    return deduplicate(datablocks)


def resolve_objects(objects: Sequence[str], collections: Sequence[str]) -> list[Object]:
    members = [obj for collection in resolve_datablocks(collections, "collections") for obj in collection.all_objects]
    return deduplicate([*resolve_datablocks(objects, "objects"), *members])


def get_visible_objects() -> list[Object]:
    return [obj for obj in get_view_layer().objects if obj.visible_get()]


def expand_assemblies(objects: Sequence[Object]) -> dict[Object, list[Object]]:
    """Map each of `objects` to its members: the whole subtree of an empty or an armature, else the object alone."""
    roots = {obj for obj in objects if obj.type in ("EMPTY", "ARMATURE")}
    children = build_children_map() if roots else {}
    return {obj: collect_subtree(obj, children) if obj in roots else [obj] for obj in objects}


def get_assembly_members(objects: Sequence[Object]) -> list[Object]:
    return deduplicate(itertools.chain.from_iterable(expand_assemblies(objects).values()))


def parse_frame_ranges(frames: Sequence[str], max_count: int) -> list[int]:
    """Return the distinct frames of inclusive ranges such as "5" or "1-24". Raise ToolError beyond `max_count`."""
    frame_ranges = []
    for text in frames:
        match = re.fullmatch(r"\s*(-?\d{1,6})\s*(?:(?:-|\.\.)\s*(-?\d{1,6})\s*)?", text)
        frame_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not frame_range:
            raise ToolError(
                'Nothing ran: each item of `frames` must be an integer such as "5" or an ascending range such as '
                f'"1-24", got {quote_value(text)}.'
            )
        frame_ranges.append(frame_range)
    frame_count = sum(map(len, frame_ranges))
    if frame_count > max_count:
        raise ToolError(f"Nothing ran: `frames` must have at most {max_count:,} frames, got {frame_count:,}.")
    return deduplicate(itertools.chain.from_iterable(frame_ranges))


def validate_point(point: Sequence[float], name: str) -> Array:
    """Return `point` as an array of shape (3,). `name` is the argument's name, for the error message."""
    if len(point) != 3:
        raise ToolError(f"Nothing ran: `{name}` must be three numbers, such as [0, 0, 1], got {quote_value(point)}.")
    return np.array(point, "f8")


def get_length_unit() -> str:
    """Return the name or length of one scene unit, or "" if it is the meter."""
    units = get_scene().unit_settings
    scale = round_float32(units.scale_length)
    if units.system == "NONE" or scale == 1:
        return ""
    names = {1e-6: "µm", 0.001: "mm", 0.01: "cm", 0.1: "dm", 1000: "km", 0.0254: "in", 0.3048: "ft", 0.9144: "yd"}
    return names.get(scale, f"{scale:g} m")


def get_meters_per_unit() -> float:
    units = get_scene().unit_settings
    return 1.0 if units.system == "NONE" else float(units.scale_length)


def resolve_path(path: str) -> str:
    """Return `path` as an absolute path. A relative path starts at the directory of the open file.

    Blender's operators expand neither ~ nor //, and the working directory of a GUI Blender is arbitrary.
    """
    if "\0" in path or path != path.encode(errors="replace").decode():
        raise ToolError(f"Nothing ran: a path must be valid Unicode with no null character, got {quote_value(path)}.")
    path = os.path.expanduser(path)
    if path.startswith("//") or not os.path.isabs(path):
        if not bpy.data.filepath and (path.startswith("//") or not bpy.app.background):
            raise ToolError(f"Nothing ran: the scene is untitled, so pass an absolute path, got {quote_value(path)}.")
        path = os.path.join(os.path.dirname(bpy.data.filepath), path.removeprefix("//"))
    return os.path.abspath(path)


def is_same_file(path_a: str, path_b: str) -> bool:
    return path_a == path_b or (os.path.exists(path_a) and os.path.exists(path_b) and os.path.samefile(path_a, path_b))


def get_file_stamp(path: str) -> tuple[int, int] | None:
    """Return the size and modification time of a file, or None if there is none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def get_file_backed_datablocks() -> list[Rna]:
    """Return the datablocks that refer to an external file."""
    data_collections = ("libraries", "images", "sounds", "fonts", "movieclips", "volumes", "cache_files")
    datablocks = itertools.chain.from_iterable(getattr(bpy.data, name) for name in data_collections)
    return [datablock for datablock in datablocks if datablock.filepath not in ("", "<builtin>")]


def patch_attributes(exit_stack: contextlib.ExitStack, owner: Any, **values: Any) -> None:
    """Set `values` on `owner`, and restore the old values when `exit_stack` closes."""
    for name, value in values.items():
        old_value = getattr(owner, name)
        if isinstance(value, tuple):
            old_value = tuple(old_value)  # a property array is a live view
        if old_value != value:
            setattr(owner, name, value)
            exit_stack.callback(setattr, owner, name, old_value)


def patch_preferences(exit_stack: contextlib.ExitStack, section: Rna, **values: Any) -> None:
    """As `patch_attributes`, and also restore `is_dirty`, so that Blender does not save the preferences."""
    if any(getattr(section, name) != value for name, value in values.items()):
        exit_stack.callback(setattr, get_preferences(), "is_dirty", get_preferences().is_dirty)
        patch_attributes(exit_stack, section, **values)


@functools.cache
def get_handler_lists() -> dict[str, list[Any]]:
    events = {name: getattr(bpy.app.handlers, name) for name in dir(bpy.app.handlers)}
    return {name: handlers for name, handlers in events.items() if isinstance(handlers, list)}


def get_foreign_handlers(event: str) -> list[Any]:
    """Return the handlers of `event` that belong to the user, an add-on or a script."""
    return [handler for handler in get_handler_lists()[event] if getattr(handler, "__globals__", None) is not globals()]


def has_foreign_frame_handlers() -> bool:
    return any(map(get_foreign_handlers, FRAME_EVENTS))


FRAME_EVENTS = ("frame_change_pre", "frame_change_post")
UNINTERRUPTIBLE_CODES: set[types.CodeType] = set()


def uninterruptible(function: FunctionT) -> FunctionT:
    """Mark a function that must finish even if the script that has called it is cancelled."""
    UNINTERRUPTIBLE_CODES.add(function.__code__)
    return function


@contextlib.contextmanager
def temporary_data_scope() -> Iterator[contextlib.ExitStack]:
    """Yield an ExitStack. On exit, close it and remove new datablocks, except those that a frame handler has used."""
    names = "scenes objects cameras lights worlds materials images node_groups actions hair_curves meshes".split()
    names.append("grease_pencils" if bpy.app.version >= (5, 0) else "grease_pencils_v3")
    data_collections = [getattr(bpy.data, name) for name in names]
    existing = set(itertools.chain(*data_collections))
    try:
        with contextlib.ExitStack() as exit_stack:
            yield exit_stack
    finally:
        created = set(itertools.chain(*data_collections)) - existing
        if has_foreign_frame_handlers():
            user_map = get_blend_data().user_map(subset=created)
            while referenced := {datablock for datablock in created if not user_map[datablock] <= created}:
                created -= referenced
        bpy.data.batch_remove(list(created))


def get_object_mode() -> str:
    active = get_view_layer().objects.active
    return str(active.mode) if active else "OBJECT"


def set_object_mode(mode: str) -> bool:
    """Switch the active object to `mode`, and return whether it is now in that mode."""
    operators: Rna = bpy.ops.object
    if mode != get_object_mode():
        try:
            with override_window_context(use_viewport=True):
                operators.mode_set(mode=mode)
        except (RuntimeError, TypeError):  # the operator's poll failed, or the object's type has no such mode
            return False
    return mode == get_object_mode()


def flush_edit_mode() -> None:
    """Write pending Edit Mode changes to the objects' data."""
    if get_object_mode() == "EDIT":
        for obj in get_view_layer().objects:
            if obj.mode == "EDIT":
                obj.update_from_editmode()


def get_fcurves(datablock: Rna, include_nla_strips: bool = False) -> list[Rna]:
    """Return the F-curves of the action slot of `datablock` and, if `include_nla_strips`, of its NLA strips."""
    animation_data = getattr(datablock, "animation_data", None)
    if not animation_data:
        return []
    action_users = [animation_data]
    if include_nla_strips:
        action_users += [strip for track in animation_data.nla_tracks for strip in track.strips]
    slots = [(user.action, user.action_slot) for user in action_users if user.action and user.action_slot]
    channelbags = [
        strip.channelbag(slot) for action, slot in slots for layer in action.layers for strip in layer.strips
    ]
    return [fcurve for channelbag in channelbags if channelbag for fcurve in channelbag.fcurves]


def get_node_tree(datablock: Rna) -> Rna:
    """Return the node tree that a material, world or light renders with, or None. Blender 4 can have an unused one."""
    tree = getattr(datablock, "node_tree", None)
    return tree if tree and (bpy.app.version >= (5, 0) or datablock.use_nodes) else None


def enable_nodes(datablock: Rna) -> Rna:
    if bpy.app.version < (5, 0):
        datablock.use_nodes = True
    return datablock


def find_node_by_type(tree: Rna, node_type: str) -> Rna:
    return next((node for node in tree.nodes if node.type == node_type), None)


def collect_upstream_nodes(tree: Rna, start_node: Rna) -> list[Rna]:
    """Return `start_node` and the nodes of `tree` that reach it through unmuted links, breadth first."""
    sources = defaultdict(list)
    for link in tree.links:
        if not link.is_muted:
            sources[link.to_node].append(link.from_node)
    nodes = [start_node] if start_node else []
    for node in nodes:
        nodes += [source for source in deduplicate(sources[node]) if source not in nodes]
    return nodes


def get_rendered_nodes(datablock: Rna) -> list[Rna]:
    """Return the nodes of a material, world or light that reach its active output."""
    tree = get_node_tree(datablock)
    if not tree:
        return []
    engine = "CYCLES" if get_scene().render.engine == "CYCLES" else "EEVEE"
    return collect_upstream_nodes(tree, tree.get_output_node(engine))


def get_unbaked_point_caches() -> list[Rna]:
    scene = get_scene()
    owners = [scene.rigidbody_world]
    for obj in scene.objects:
        for modifier in obj.modifiers:
            canvas = getattr(modifier, "canvas_settings", None)
            owners += canvas.canvas_surfaces if canvas else [getattr(modifier, "particle_system", modifier)]
    hair = [owner for owner in owners if isinstance(owner, bpy.types.ParticleSystem) and is_static_hair(owner)]
    caches = [getattr(owner, "point_cache", None) for owner in owners if owner not in hair]
    return [cache for cache in caches if cache and not cache.is_baked]


def is_static_hair(system: Rna) -> bool:
    return bool(system.settings.type == "HAIR" and not system.use_hair_dynamics)


def read_property_array(items: Rna, name: str, dtype: str, width: int = 1, count: int = 0) -> Array:
    """Read the property `name` of all `items` into an array of shape (n,), or (n, `width`) if `width` exceeds 1.

    `dtype` must be the type that Blender stores: any other is 50 times slower. A known `count` saves `len(items)`,
    which traverses a linked list.
    """
    values = np.empty((count or len(items)) * width, dtype)
    items.foreach_get(name, values)
    return values.reshape(-1, width) if width > 1 else values


def round_values(values: Array | Sequence[Any] | float, digits: int = 6) -> Any:
    return (np.round(np.asarray(values, "f8"), digits) + 0.0).tolist()  # adding zero turns -0.0 into 0.0


# ---------------------------------------- Property serialization ----------------------------------------
# Converts Blender's data to plain values, in order to report, compare and restore it. No result refers to Blender's
# memory, so results stay valid across an undo.

FLOAT32_TYPE_NAMES = ("Vector", "Matrix", "Euler", "Quaternion", "Color", "bpy_prop_array")
PropertyValues = dict[str, Any]  # of one datablock, by data path


class JsonConverter:
    """Converts one Python or Blender value to JSON data, and stops when the result exceeds the response limit."""

    def __init__(self, truncator: ResponseTruncator) -> None:
        self.truncator = truncator
        self.value_count = 0

    def convert(self, value: Any, path: str = "result", ancestor_ids: tuple[int, ...] = ()) -> Any:
        """Return `value` as JSON data. `path` names it in `cut`, and `ancestor_ids` detect reference cycles."""
        self.value_count += 1
        if value is None or isinstance(value, (str, float)):
            return value
        if isinstance(value, int):
            return value if abs(value) < 1e308 else "<a huge integer>"
        if id(value) in ancestor_ids or len(ancestor_ids) > MAX_NESTING_DEPTH:
            return "<nested in itself, or too deeply>"
        try:
            return self.convert_compound(value, path, (*ancestor_ids, id(value)))
        except ReferenceError:
            return "<removed>"

    def convert_compound(self, value: Any, path: str, ancestor_ids: tuple[int, ...]) -> Any:
        if isinstance(value, bpy.types.bpy_struct):
            name = getattr(value, "name", None)
            fields = read_rna_settings(value, include_defaults=True) if name is None else {}
            return omit_empty(type=type(value).__name__, name=name) | fields
        for method in ("tolist", "to_dict", "to_list", "__fspath__"):  # numpy scalars, custom properties, paths
            if hasattr(type(value), method) and not getattr(value, "ndim", 0):
                return self.convert(getattr(value, method)(), path, ancestor_ids)
        is_float32 = type(value).__name__ in FLOAT32_TYPE_NAMES
        if isinstance(value, (bytes, io.IOBase)) or not (is_float32 or hasattr(type(value), "__iter__")):
            return repr(value)
        items: dict[Any, Any] = {}
        for index, item in enumerate(sorted(value, key=str) if isinstance(value, (set, frozenset)) else value):
            if index >= 24 and self.value_count > MAX_RESPONSE_CHARS:  # an iterator may be infinite
                self.truncator.record_truncation(path, index, operator.length_hint(value, index + 1))
                break
            key: object = index
            if isinstance(value, dict):
                key = summarize_value(item) if isinstance(item, bpy.types.bpy_struct) else str(item)
                item = value[item]
            if is_float32 and isinstance(item, float):
                item = round_float32(item)
            items[key] = self.convert(item, f"{path}.{key}", ancestor_ids)
        return items if isinstance(value, dict) else list(items.values())


def to_json_value(value: Any) -> Any:
    return JsonConverter(ResponseTruncator()).convert(value)


def summarize_value(value: Any) -> Any:
    """Return a property's `value` as JSON data, with a struct replaced by its name."""
    if isinstance(value, bpy.types.bpy_struct):
        return getattr(value, "name", type(value).__name__)
    return to_json_value(round_float32(value) if isinstance(value, float) else value)


def get_property_default(prop: Rna) -> Any:
    if getattr(prop, "is_enum_flag", False):
        return prop.default_flag
    return prop.default_array if getattr(prop, "is_array", False) else getattr(prop, "default", None)


def read_rna_settings(owner: Rna, include_defaults: bool = False, reference: Rna = None) -> Json:
    """Return the properties of `owner`, except collections and those of a generic base type.

    Unless `include_defaults`, return only writable ones that differ from `reference`, or else from their defaults.
    """
    generic_types = ("ID", "Node", "Modifier", "Constraint")
    bases: list[Rna] = [base for base in type(owner).__mro__ if base.__name__ in generic_types]
    inherited = {name for base in bases for name in base.bl_rna.properties.keys()} - {"influence", "mute"}
    settings = {}
    for prop in owner.bl_rna.properties:
        name = prop.identifier
        if prop.type == "COLLECTION" or name in inherited or name.startswith(("rna_type", "open_", "bl_")):
            continue
        value = summarize_value(getattr(owner, name, None))
        if include_defaults:
            settings[name] = value
        elif not prop.is_readonly:
            default = getattr(reference, name) if reference else get_property_default(prop)
            if value != summarize_value(default):
                settings[name] = value
    return omit_empty(**settings)


def read_custom_properties(datablock: Rna) -> Json:
    keys = datablock.keys()
    if bpy.app.version < (5, 0):
        # Blender 4 stores add-on settings as custom properties, and adds a group `cycles` to a camera that it saves.
        declared = datablock.bl_rna.properties
        keys = [key for key in keys if not (key in declared and declared[key].is_runtime)]
        keys = [key for key in keys if key != "cycles" or not hasattr(datablock[key], "to_dict")]
    return {key: to_json_value(datablock[key]) for key in keys}


# Properties that are computed from others, or are runtime state that the file does not store.
DERIVED_PROPERTIES = set(
    """rna_type original preview depsgraph library_weak_reference override_library tag is_runtime_data use_extra_user
    all_objects strips_all loop_triangles loop_triangle_polygons vertex_normals polygon_normals corner_normals
    internal_links particles pixels matrix_world matrix_local matrix_basis dimensions texspace_location texspace_size
    active_material location_absolute packed_files uv_layer_clone uv_layer_stencil frame_float
    linear_colorspace_settings wireframe_color_type library collection_objects collection_children""".split()
)
DERIVED_PROPERTIES_BY_TYPE = {
    "Mesh": {"vertices", "edges", "loops", "uv_layers", "vertex_colors", "color_attributes"},  # all in `attributes`
    "MeshPolygon": {"vertices", "material_index", "select", "hide", "use_smooth", "use_freestyle_mark"},
    "Curves": {"points", "position_data", "normals", "curves"},
    "PointCloud": {"points"},
    "Keyframe": {"co_ui"},
    "Scene": {"objects"},
    "ViewLayer": {"objects", "active_layer_collection"},
    "PoseBone": {"matrix"},
    "ParticleEdit": {"object"},
    "Image": {"filepath", "file_format", "resolution"},  # setting or reading these loads the image
    "View3DCursor": {"matrix"},
}


class PropertyLayout(NamedTuple):
    """The names of the properties that hold the state of one RNA type."""

    scalars: list[str]
    arrays: list[str]
    pointers: list[str]
    collections: list[str]
    numeric: list[tuple[str, str, int]]  # name, numpy type and width, for `read_property_array`


PROPERTY_LAYOUT_CACHE: dict[tuple[str, int], PropertyLayout] = {}


def get_property_layout(rna: Rna) -> PropertyLayout:
    key = rna.identifier, len(rna.properties)  # add-ons can add properties at any time
    if key not in PROPERTY_LAYOUT_CACHE:
        layout = PROPERTY_LAYOUT_CACHE[key] = PropertyLayout([], [], [], [], [])
        derived = DERIVED_PROPERTIES | DERIVED_PROPERTIES_BY_TYPE.get(rna.identifier, set())
        for name, prop in rna.properties.items():
            is_skipped_name = name in derived or name.startswith("bl_")
            is_builtin = not prop.is_runtime  # an add-on may use any name
            if (is_skipped_name and is_builtin) or getattr(prop, "is_deprecated", False):
                continue
            if prop.type == "POINTER":
                layout.pointers.append(name)
            elif prop.type == "COLLECTION":
                layout.collections.append(name)
            elif not prop.is_readonly:
                is_array = getattr(prop, "is_array", False)
                (layout.arrays if is_array else layout.scalars).append(name)
                if prop.type != "STRING":
                    dtype = {"FLOAT": "f4", "BOOLEAN": "?"}.get(prop.type, "i4")
                    layout.numeric.append((name, dtype, prop.array_length if is_array else 1))
    return PROPERTY_LAYOUT_CACHE[key]


def to_nested_tuple(array: Rna) -> tuple[Any, ...]:
    items = tuple(array)
    return tuple(map(to_nested_tuple, items)) if items and not isinstance(items[0], (int, float)) else items


def compute_collection_checksum(items: Rna) -> int:
    """Return a checksum of the length and the numeric properties of the non-empty collection `items`."""
    checksum = len(items)
    for name, dtype, width in get_property_layout(items[0].bl_rna).numeric:
        try:
            checksum = zlib.crc32(read_property_array(items, name, dtype, width), checksum)
        except (RuntimeError, TypeError):  # `foreach_get` does not support this property
            values = [to_json_value(getattr(item, name, None)) for item in items]
            checksum = zlib.crc32(repr(values).encode(), checksum)
    return checksum


def is_standalone_datablock(value: Rna) -> bool:
    """Return whether `value` is a datablock that is not embedded in another, as a material's node tree is."""
    return isinstance(value, bpy.types.ID) and not value.is_embedded_data


def serialize_datablock(datablock: Rna) -> PropertyValues:
    """Return the properties of `datablock`, and checksums of its other content."""
    return read_struct_values(datablock) | compute_content_checksums(datablock)


def read_struct_values(root: Rna, root_prefix: str = "") -> PropertyValues:
    """Return the properties of `root`, a datablock or a struct in one, at any depth, by `root_prefix` plus path.

    Other datablocks are represented by their names, and long arrays by checksums.
    """
    values: PropertyValues = {}
    pending = [(root_prefix, root)]
    visited_paths = {root: ""}

    def visit_struct(path: str, child: Rna) -> None:
        if child is None or is_standalone_datablock(child):
            values[path] = child and child.name
        elif child in visited_paths or (is_standalone_datablock(child.id_data) and child.id_data != root.id_data):
            values[path] = getattr(child, "name", None) or visited_paths.get(child)
        else:
            visited_paths[child] = path
            pending.append((path + ".", child))

    for prefix, owner in pending:
        layout = get_property_layout(owner.bl_rna)
        values.update({prefix + name: getattr(owner, name, None) for name in layout.scalars})
        values.update({prefix + name: to_nested_tuple(getattr(owner, name)) for name in layout.arrays})
        if isinstance(owner, get_custom_property_types()):
            with contextlib.suppress(TypeError):  # a modifier has no custom properties from Blender 5.2 on
                values[prefix + "[]"] = repr(read_custom_properties(owner))
        for name in layout.collections:
            values[prefix + name], members = serialize_collection(getattr(owner, name))
            for key, member in members:
                visit_struct(f"{prefix}{name}[{key}]", member)
        for name in layout.pointers:
            visit_struct(prefix + name, getattr(owner, name, None))
    return values


@functools.cache
def get_custom_property_types() -> tuple[type, ...]:
    return bpy.types.ID, bpy.types.PoseBone, bpy.types.Bone, bpy.types.Node, bpy.types.NodesModifier


def serialize_collection(items: Rna) -> tuple[object, list[tuple[str, Rna]]]:
    """Return a value that summarizes `items`, and the (key, member) pairs that must be read individually."""
    if not len(items):
        return (), []
    first = items[0]
    if first is None or is_standalone_datablock(first):
        return tuple(items.keys() if len(items) > 100 else [item and item.name for item in items]), []
    layout = get_property_layout(first.bl_rna)
    names = items.keys() if first.bl_rna.name_property else []  # `keys` is slow on a large unnamed collection
    is_read_individually = first.bl_rna.identifier in ("TextLine", "CurveMapPoint", "PaletteColor", "ColorRampElement")
    if not names and not (layout.pointers or layout.collections or is_read_individually):
        return compute_collection_checksum(items), []
    if len(set(names)) == len(items):
        return tuple(names), [(f'"{bpy.utils.escape_identifier(name)}"', item) for name, item in items.items()]
    return len(items), [(str(index), item) for index, item in enumerate(items)]


def compute_content_checksums(datablock: Rna) -> PropertyValues:
    """Return checksums of the content that `read_struct_values` omits: pixels and vertex weights."""
    checksums: PropertyValues = {}
    if isinstance(datablock, bpy.types.Image):
        if datablock.is_dirty:
            checksums["pixels"] = zlib.crc32(read_image_pixels(datablock))
        if datablock.packed_file:
            checksums["pixels_packed"] = zlib.crc32(read_packed_bytes(datablock))
    elif isinstance(datablock, bpy.types.Object) and datablock.type == "MESH" and datablock.vertex_groups:
        mesh: Rna = datablock.data
        checksums["weights"] = compute_weights_checksum(mesh.vertices[:20_000])  # weights have no bulk access
    return checksums


def compute_weights_checksum(vertices: Iterable[Rna]) -> int:
    return hash(tuple((vertex.index, group.group, group.weight) for vertex in vertices for group in vertex.groups))


def read_packed_bytes(image: Rna) -> bytes:
    return bytes(image.packed_file.data) if image.packed_file else b""


def read_image_pixels(image: Rna) -> Array:
    """Return the pixels of `image` as a flat float32 array."""
    values = np.empty(len(image.pixels), "f4")
    image.pixels.foreach_get(values)
    return values


def find_differing_paths(old: PropertyValues, new: PropertyValues) -> list[str]:
    if old == new:
        return []
    paths = [path for path in {**old, **new} if old.get(path) != new.get(path)]
    return [path for path in paths if repr(old.get(path)) != repr(new.get(path))]  # NaN differs from itself


def set_value_at_path(datablock: Rna, path: str, value: Any) -> None:
    """Assign `value` to the data `path` of `datablock`. For a pointer, `value` may be a datablock's name."""
    ((owner_path, key, name),) = re.findall(r'^(.*?)(?:\["([^"]*)"\]|\.?(\w+))$', path)
    owner = datablock.path_resolve(owner_path) if owner_path else datablock
    if key:
        owner[key] = value
    elif isinstance(value, str) and (prop := owner.bl_rna.properties[name]).type == "POINTER":
        setattr(owner, name, getattr(bpy.data, get_data_collection_for_type(prop.fixed_type.identifier))[value])
    else:
        setattr(owner, name, value)


def restore_values(datablock: Rna, expected: PropertyValues, actual: PropertyValues) -> bool:
    """Assign each value of `expected` that differs from `actual`, and return whether any did.

    Not every path can be assigned, so the caller must read the values back.
    """
    paths = find_differing_paths(expected, actual)
    for path in paths:
        with contextlib.suppress(ValueError, TypeError, AttributeError, LookupError, RuntimeError):
            set_value_at_path(datablock, path, expected[path])
    return bool(paths)


class DatablockKey(NamedTuple):
    """Identifies a datablock across an undo or a reload, which invalidate Python references."""

    data_collection: str
    name: str
    library: str | None

    @staticmethod
    def from_datablock(datablock: Rna) -> DatablockKey:
        library = datablock.library.name if datablock.library else None
        return DatablockKey(get_data_collection_name(datablock), datablock.name, library)

    def resolve(self) -> Rna:
        """Return the datablock, or None if it does not exist."""
        datablocks = getattr(bpy.data, self.data_collection)
        datablock = datablocks.get(self.name)  # 20 times as fast as the lookup with a library
        if not datablock or not (self.library or datablock.library):
            return datablock
        libraries = get_blend_data().libraries
        library_path = libraries[self.library].filepath if self.library in libraries.keys() else None
        return datablocks.get((self.name, library_path))


def get_data_collection_name(datablock: Rna) -> str:
    """Return the name of the collection in bpy.data that holds `datablock`."""
    return get_data_collection_for_type(datablock.bl_rna.identifier)


@functools.cache
def get_data_collection_for_type(identifier: str) -> str:
    rna_type = getattr(bpy.types, identifier, bpy.types.NodeTree)  # an add-on's node tree type is not in bpy.types
    base_names = [base.__name__ for base in rna_type.__mro__ if base.__name__ != "ID"]
    properties = [prop for prop in get_blend_data().bl_rna.properties if prop.type == "COLLECTION"]
    return next((str(prop.identifier) for prop in properties if prop.fixed_type.identifier in base_names), "")


# ---------------------------------------- Animated values ----------------------------------------


class AnimatedChannel(NamedTuple):
    """A property, or one component of it, that has an F-curve."""

    owner: DatablockKey
    in_node_tree: bool
    data_path: str
    array_index: int

    def resolve_datablock(self) -> Rna:
        owner = self.owner.resolve()
        return owner.node_tree if owner and self.in_node_tree else owner

    def read_value(self) -> Any:
        datablock = self.resolve_datablock()
        return datablock and read_animated_value(datablock, self.data_path, self.array_index)

    def write_value(self, value: Any) -> None:
        datablock = self.resolve_datablock()
        if not datablock or read_animated_value(datablock, self.data_path, self.array_index) in (value, None):
            return
        current = datablock.path_resolve(self.data_path)
        if isinstance(current, (str, int, float)):
            set_value_at_path(datablock, self.data_path, value)
        else:
            current[self.array_index] = value
        datablock.update_tag()


def read_animated_value(datablock: Rna, path: str, array_index: int) -> Any:
    try:
        value = datablock.path_resolve(path)
        return value if isinstance(value, (str, int, float)) else value[array_index]
    except (ValueError, IndexError, TypeError):  # an F-curve for a property that no longer exists
        return None


def iterate_animated_values(unkeyed_only: bool) -> Iterator[tuple[AnimatedChannel, Any, Rna]]:
    """Yield each animated channel in the file, with its current value and its F-curve.

    With `unkeyed_only`, skip those whose value is known to equal their keys. Blender resets the rest at evaluation.
    """
    if not get_blend_data().actions:
        return
    frame = get_scene().frame_current_final
    for owner in iterate_datablocks():
        for datablock in filter(None, (owner, getattr(owner, "node_tree", None))):
            for fcurve in get_fcurves(datablock, include_nla_strips=True):
                value = read_animated_value(datablock, fcurve.data_path, fcurve.array_index)
                if value is None:
                    continue
                is_comparable = unkeyed_only and not isinstance(value, str) and not datablock.animation_data.nla_tracks
                if not is_comparable or abs(value - fcurve.evaluate(frame)) > 1e-6:
                    key = DatablockKey.from_datablock(owner)
                    yield AnimatedChannel(key, datablock != owner, fcurve.data_path, fcurve.array_index), value, fcurve


@contextlib.contextmanager
def preserve_unkeyed_edits(mute_fcurves: bool) -> Iterator[None]:
    """Restore unkeyed values on exit. `mute_fcurves` mutes their F-curves until then, so that copies show them."""
    unkeyed_values = list(iterate_animated_values(unkeyed_only=True))
    try:
        with contextlib.ExitStack() as exit_stack:
            if mute_fcurves:
                for _, _, fcurve in unkeyed_values:
                    patch_attributes(exit_stack, fcurve, mute=True)
            yield
    finally:
        update_view_layer()  # unmuting an F-curve, or rendering, evaluates the animation again
        for channel, value, _ in unkeyed_values:
            channel.write_value(value)
        update_view_layer()


# ---------------------------------------- Image buffers ----------------------------------------


class ImageBufferSnapshot:
    """The pixels of an image, which neither undo nor a .blend file holds.

    They are stored at the image's bit depth, in chunks. Snapshots of one image share the chunks that are equal.
    """

    CHUNK_LENGTH = 2**18  # values

    def __init__(self, size: tuple[int, ...], dtype: str, chunks: list[bytes]) -> None:
        self.size = size
        self.dtype = dtype
        self.chunks = chunks

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageBufferSnapshot) and vars(self) == vars(other)

    @classmethod
    def from_image(cls, image: Rna) -> ImageBufferSnapshot:
        pixels = read_image_pixels(image)
        previous = get_latest_image_snapshots().get(image.session_uid)
        previous_chunks = iter(previous.chunks if previous else ())
        dtype = "f4" if image.is_float else "u1"
        chunks = []
        for start in range(0, len(pixels), cls.CHUNK_LENGTH):
            values = pixels[start : start + cls.CHUNK_LENGTH]
            if dtype == "u1":
                values *= 255
                values += 0.5
            chunk = values.astype(dtype).tobytes()
            previous_chunk = next(previous_chunks, b"")
            chunks.append(previous_chunk if previous_chunk == chunk else chunk)
        snapshot = cls(tuple(image.size), dtype, chunks)
        if previous and previous == snapshot:
            return previous
        get_latest_image_snapshots()[image.session_uid] = snapshot
        return snapshot

    def write_to_image(self, image: Rna, mark_dirty: bool) -> None:
        """Write the pixels to `image` if they differ, or if `mark_dirty` is set and `image` is not yet dirty."""
        ensure_image_buffer(image, self.size)
        if (mark_dirty and not image.is_dirty) or self != self.from_image(image):
            pixels = np.frombuffer(b"".join(self.chunks), self.dtype)
            image.pixels.foreach_set(pixels / np.float32(255) if self.dtype == "u1" else pixels.copy())
            image.update()


@functools.cache
def get_latest_image_snapshots() -> weakref.WeakValueDictionary[int, ImageBufferSnapshot]:
    """Return the latest snapshot of each image by session_uid, for as long as an undo step refers to it."""
    return weakref.WeakValueDictionary()


def ensure_image_buffer(image: Rna, size: tuple[int, ...]) -> None:
    """Give `image` a pixel buffer whose width and height are `size`."""
    if not image.size[0]:  # its file is missing, so it has no buffer
        image.source = "GENERATED"
    if tuple(image.size) != size:
        image.scale(*size)


def get_packed_size(image: Rna) -> int:
    return sum(tile.packed_file.size for tile in image.packed_files)


def is_dirty_image(image: Rna) -> bool:
    return bool(image.is_dirty and image.source != "VIEWER")


def get_dirty_images() -> list[Rna]:
    return [image for image in get_blend_data().images if is_dirty_image(image)]


def keep_dirty_images_loaded() -> float | None:
    """Access the buffer of each dirty image: a GUI Blender frees buffers not used recently, even unsaved ones.

    Return the timer interval in seconds, or None if no image is dirty.
    """
    sizes = [tuple(image.size) for image in get_dirty_images()]
    return 1 if sizes else None


# ======================================== Change tracking ========================================
# Detects what has changed in the open file and who changed it, and holds the state of each client and each call.
# A datablock is "tagged" if the depsgraph has reported an update of it, which does not prove that it has changed. A
# change is "external" if the user or another program made it, and not one of our calls.

# ---------------------------------------- Image undo ----------------------------------------


def pack_pixels(image: Rna) -> None:
    """Pack the buffer of `image`. A float buffer is premultiplied, so it must not be multiplied again when loaded."""
    image.pack()
    if image.is_float and image.alpha_mode == "STRAIGHT":
        image.alpha_mode = "PREMUL"


class ImageUndoGuard:
    """Preserves image pixels across an undo or a redo, including the user's, in two cases that would lose them.

    Blender may discard the unsaved pixels of an image that it reloads, which it does within two undo steps of an edit
    to that datablock, or of a save that remaps paths. And an undo to before a save reverts the packing of dirty images.
    """

    def __init__(self) -> None:
        self.image_settings: dict[int, PropertyValues] = {}  # of each dirty image by session_uid, as last observed
        self.observed_step = ""  # the active undo step at that time
        self.edit_steps: set[str] = set()  # steps that were active when an image datablock was edited
        self.pixel_snapshots: dict[int, ImageBufferSnapshot] = {}  # during an undo
        self.packed_data: dict[int, bytes] = {}  # as of the last save that packed the image
        self.packed_uids: list[int] = []  # of the images that had their saved packing when the running undo began

    def record_edit_steps(self, has_edit: bool = False) -> None:
        """Record the undo steps since the last call, if `has_edit` or the settings of a dirty image have changed."""
        settings = {image.session_uid: read_struct_values(image) for image in get_dirty_images()}
        stack = read_undo_stack() if settings or has_edit else None
        has_edit |= any(self.image_settings.get(uid, values) != values for uid, values in settings.items())
        if stack and has_edit:
            is_observed = self.image_settings and self.observed_step in stack.steps
            steps = stack.steps[stack.steps.index(self.observed_step) :] if is_observed else [stack.active]
            self.edit_steps = self.edit_steps.intersection(stack.steps).union(steps)
        self.image_settings = settings
        self.observed_step = stack.active if stack else ""

    def may_reload_images(self) -> bool:
        """Return whether the next undo or redo may reload an image. An unreadable undo stack counts as True."""
        stack = read_undo_stack()
        if not stack or stack.active not in stack.steps:
            return True
        index = stack.steps.index(stack.active)
        return not self.edit_steps.isdisjoint(stack.steps[max(index - 2, 0) : index + 2])

    def pack_image(self, image: Rna) -> None:
        """Pack `image` for a save, and store the packed data in case an undo reverts the packing."""
        pack_pixels(image)
        if image.source != "TILED":  # Python can pack only one tile from memory
            self.packed_data[image.session_uid] = read_packed_bytes(image)

    def has_saved_packing(self, image: Rna) -> bool:
        data = self.packed_data.get(image.session_uid)
        return data is not None and get_packed_size(image) == len(data)

    def on_undo_pre(self, *_: Rna) -> None:
        self.record_edit_steps()
        images = get_dirty_images() if self.image_settings and self.may_reload_images() else []
        self.pixel_snapshots = {image.session_uid: ImageBufferSnapshot.from_image(image) for image in images}
        self.packed_uids = [image.session_uid for image in get_blend_data().images if self.has_saved_packing(image)]

    def on_undo_post(self, repack: bool) -> None:
        """Restore the pixels that the undo has discarded and, if `repack`, the packed data that it has reverted."""
        for image in get_blend_data().images:
            pixels = self.pixel_snapshots.get(image.session_uid)
            if repack and image.session_uid in self.packed_uids and not self.has_saved_packing(image):
                pixels = ImageBufferSnapshot.from_image(image) if image.is_dirty else pixels
                data = self.packed_data[image.session_uid]
                image.pack(data=data, data_len=len(data))
                image.source = "FILE"
                image.buffers_free()
                self.record_edit_steps(has_edit=True)
            if pixels and not image.is_dirty:
                pixels.write_to_image(image, mark_dirty=True)
        self.pixel_snapshots = {}


image_undo_guard = ImageUndoGuard()


# ---------------------------------------- Snapshots and change attribution ----------------------------------------
# Blender's handlers and undo stack indicate when a change may have occurred. Comparing snapshots shows what changed.


class SceneSnapshot(NamedTuple):
    """The state of the whole file that is cheap to read. A uid is a session_uid, which survives renaming and undo."""

    names: dict[str, dict[int, str]]  # by data collection and uid; snapshots share an inner dict while it is unchanged
    flag_bits: dict[str, bytes]  # by data collection, one byte per datablock: fake user, and an object's hide flags
    matrices: bytes  # `matrix_basis` of each object, as float32
    visible_uids: frozenset[int]
    content_signatures: dict[int, str]  # custom properties, and the checksums of texts and scene settings
    context_state: tuple[object, ...]  # the scene, frame, mode, active object and selection
    revision: int  # of the ChangeTracker, when the snapshot was taken

    def get_comparison_key(self) -> tuple[object, ...]:
        """Return a value without uids, which is equal for equal scenes even after the file has been reloaded."""
        keys = {
            uid: (data_collection, name) for data_collection, names in self.names.items() for uid, name in names.items()
        }
        content_signatures = {keys[uid]: text for uid, text in self.content_signatures.items()}
        visible_keys = {keys.get(uid) for uid in self.visible_uids}
        return list(keys.values()), self.flag_bits, self.matrices, visible_keys, content_signatures, self.context_state

    def has_datablock(self, data_collection: str, uid: int) -> bool:
        return data_collection in TOOL_DATA_COLLECTIONS or uid in self.names.get(data_collection, ())

    def filter_existing_uids(self, uids: Iterable[int]) -> set[int]:
        return {uid for uid in uids if any(uid in names for names in self.names.values())}

    def has_same_state(self, other: SceneSnapshot) -> bool:
        """Return whether all fields except `revision` equal those of `other`."""
        return self[:-1] == other[:-1]


class ChangeSource(enum.Enum):
    EXTERNAL = enum.auto()  # the user, or another program
    MUTATING_CALL = enum.auto()  # a call of ours that may change the scene
    READ_ONLY_CALL = enum.auto()  # a call of ours whose changes are all reverted


GEOMETRY_COLLECTIONS = ("meshes", "curves", "hair_curves", "pointclouds", "volumes", "lattices", "grease_pencils")
# Blender tags these along with their objects, as after a new modifier, so a tag alone does not prove a change.
INDIRECTLY_TAGGED_COLLECTIONS = (*GEOMETRY_COLLECTIONS, "collections", "scenes")


def is_edit_update(update: Rna, datablock: Rna, is_rebuild: bool) -> bool:
    """Return whether a depsgraph `update` of `datablock` shows an edit. `is_rebuild`: the relations were rebuilt."""
    if update.is_updated_transform or update.is_updated_geometry:
        return True
    if type(datablock) is bpy.types.Object:
        return bool(update.is_updated_shading) and not is_rebuild
    if type(datablock) is bpy.types.Action:
        return not update.is_updated_shading  # a frame change sets this flag
    return isinstance(datablock, (bpy.types.Material, bpy.types.World, bpy.types.NodeTree))


class ChangeTracker:
    """Tracks the changes in this Blender process. Nothing is stored in a .blend file or in the preferences.

    `baseline` is the scene as of our last call. `external_change_count` increases whenever an external edit may have
    occurred. `is_undo_step_current` is True only while the active undo step is known to hold the current scene.
    """

    def __init__(self) -> None:
        self.actor = ChangeSource.EXTERNAL
        self.client_id = ""  # of the running call
        self.revision = 0
        self.edit_revisions: dict[int, int] = {}  # the revision of each datablock's last edit, by uid
        self.tagged_uids: set[int] = set()  # tagged by the depsgraph during the running call
        self.edited_geometry_uids: set[int] = set()  # of those, the object data that was edited directly
        self.is_object_tagged = False  # in the running depsgraph update, before Blender has flushed the tags
        self.file_stamp: object = None  # of the open file, when it was last loaded or saved
        self.baseline: SceneSnapshot | None = None
        self.baseline_undo_step = ""  # the active undo step as of `baseline`
        self.is_undo_step_current = False
        self.has_external_activity = False  # a handler has received an external event since `baseline`
        self.external_edit_undo_step = ""  # the active undo step at the last external edit
        self.unpushed_uids: set[int] = set()  # the datablocks of the last external edit, if it pushed no undo step
        self.external_change_count = 0
        self.load_client_ids: list[str] = []  # for each file load, the client that caused it, or "" if external
        self.has_unsaved_agent_edits = (
            False  # `bpy.data.is_dirty` misses scripts' edits, and is meaningless when headless
        )
        self.changed_since_save = False  # by any ChangeSource
        self.deferred_updates: set[object] = set()  # one entry per change that Blender may not have evaluated yet
        self.visible_uids: frozenset[int] | None = None  # the visible objects, cached until they may differ
        self.handlers: dict[str, Callable[..., None]] = {}
        self.undo_listeners: list[weakref.WeakMethod[Callable[[], None]]] = []  # called after an undo or a load

    def register_handlers(self) -> None:
        """Register each of our handlers that is missing, as at the first call or after a script has cleared them."""
        if not self.handlers:
            methods: dict[str, Callable[..., None]] = {
                "depsgraph_update_pre": self.on_depsgraph_update_pre,
                "depsgraph_update_post": self.on_depsgraph_update_post,
                "frame_change_post": self.on_frame_change,
                "save_post": self.on_save,
                "load_post": self.on_load,
                "undo_pre": image_undo_guard.on_undo_pre,
                "redo_pre": image_undo_guard.on_undo_pre,
                "undo_post": self.on_undo,
                "redo_post": self.on_undo,
            }
            self.handlers = {event: make_persistent_handler(method) for event, method in methods.items()}
            self.file_stamp = get_file_stamp(bpy.data.filepath)
        for event, handler in self.handlers.items():
            handler_list = getattr(bpy.app.handlers, event)
            if handler not in handler_list:
                handler_list.append(handler)
                self.visible_uids = None
                self.has_external_activity |= self.actor is ChangeSource.EXTERNAL and self.baseline is not None

    def is_external_event(self) -> bool:
        """Return whether the running handler's event is external. Only an `on_` method may call this, and directly.

        A handler that Blender's event loop calls has no Python frame above it. Its event may be a deferred update.
        """
        is_called_from_python = sys._getframe(2).f_back is not None
        return self.actor is ChangeSource.EXTERNAL and (is_called_from_python or not self.deferred_updates)

    def on_depsgraph_update_pre(self, *_: Rna) -> None:
        if self.actor is ChangeSource.MUTATING_CALL:
            self.is_object_tagged = get_view_layer().depsgraph.id_type_updated("OBJECT")

    def on_depsgraph_update_post(self, _scene: Rna, depsgraph: Rna) -> None:
        if self.actor is ChangeSource.READ_ONLY_CALL:
            return
        if depsgraph != depsgraph.view_layer.depsgraph:  # an exporter evaluates a separate depsgraph
            return
        updates = list(depsgraph.updates)
        # After adding, removing or hiding anything, Blender tags the scene, and the shading of every object.
        is_rebuild = depsgraph.id_type_updated("SCENE") and any(
            type(update.id) is bpy.types.Scene for update in updates
        )
        if is_rebuild:
            self.visible_uids = None
        # If an object was tagged, Blender may have tagged its geometry only because of a modifier.
        are_geometry_tags_edits = self.actor is ChangeSource.MUTATING_CALL and not self.is_object_tagged
        edited_uids = set()
        for update in updates:
            datablock = update.id
            if are_geometry_tags_edits and update.is_updated_geometry:
                if get_data_collection_name(datablock) in GEOMETRY_COLLECTIONS:
                    self.edited_geometry_uids.add(datablock.original.session_uid)
            if is_edit_update(update, datablock, is_rebuild):
                edited_uids.add(datablock.original.session_uid)
        if self.actor is ChangeSource.MUTATING_CALL:
            self.tagged_uids |= edited_uids
        elif self.is_external_event():
            self.record_external_edit(edited_uids, updates)

    def record_external_edit(self, edited_uids: set[int], updates: Sequence[Rna]) -> None:
        self.record_edits(edited_uids)
        self.has_external_activity = True
        self.changed_since_save = True
        stack = None if bpy.app.background else read_undo_stack()
        active_step = stack.active if stack else ""
        self.unpushed_uids = set()
        if active_step == self.external_edit_undo_step:
            self.unpushed_uids = {update.id.original.session_uid for update in updates}
        self.external_edit_undo_step = active_step

    def on_frame_change(self, *_: Rna) -> None:
        if self.actor is not ChangeSource.READ_ONLY_CALL:
            self.visible_uids = None
            self.has_external_activity |= self.is_external_event()

    def notify_undo_listeners(self) -> None:
        self.undo_listeners = [reference for reference in self.undo_listeners if reference()]
        for listener in filter(None, (reference() for reference in self.undo_listeners)):
            listener()

    def on_undo(self, *_: Rna) -> None:
        self.notify_undo_listeners()
        # Our own undo takes the pixels from its restore point instead.
        image_undo_guard.on_undo_post(repack=self.actor is ChangeSource.EXTERNAL)
        keep_dirty_images_loaded()  # an undo resets the time of their last use
        self.visible_uids = None
        if self.actor is ChangeSource.EXTERNAL:
            self.changed_since_save = True
            self.reset_baseline()

    def on_save(self, path: str, *_: Rna) -> None:
        if path == bpy.data.filepath or self.actor is ChangeSource.EXTERNAL:
            image_undo_guard.record_edit_steps(has_edit=True)
        if path == bpy.data.filepath:  # otherwise a copy was saved
            self.record_file_in_sync()

    def record_file_in_sync(self) -> None:
        """Record that the scene equals the open file on disk."""
        self.has_unsaved_agent_edits = False
        self.changed_since_save = False
        self.file_stamp = get_file_stamp(bpy.data.filepath)

    def on_load(self, *_: Rna) -> None:
        self.notify_undo_listeners()
        self.load_client_ids.append("" if self.actor is ChangeSource.EXTERNAL else self.client_id)
        self.record_file_in_sync()
        self.edit_revisions.clear()
        self.visible_uids = None
        self.baseline = None
        self.is_undo_step_current = False
        if self.actor is ChangeSource.EXTERNAL:
            self.reset_baseline()

    def reset_baseline(self) -> None:
        """After an external undo, redo or load, take a new baseline once Blender has evaluated the scene.

        The active undo step then holds the current scene, unless another change has occurred in between.
        """

        def update_baseline_if_unchanged() -> None:
            is_unchanged = not self.has_external_activity and self.external_change_count == expected_change_count
            if self.actor is ChangeSource.EXTERNAL and is_unchanged:
                with override_window_context():
                    self.update_baseline(is_undo_step_current=True)
                self.is_undo_step_current = "'Global Undo'" in self.baseline_undo_step

        self.record_external_change()
        expected_change_count = self.external_change_count
        self.has_external_activity = bpy.app.background  # a headless Blender runs no timers
        self.baseline_undo_step = "not yet read"
        if not bpy.app.background:
            self.expect_deferred_update()
            bpy.app.timers.register(update_baseline_if_unchanged, persistent=True)

    def expect_deferred_update(self) -> None:
        """Ignore the event loop's updates until timers next run. A new frame or engine takes effect in that period."""

        def end_deferral() -> None:
            self.deferred_updates.discard(end_deferral)

        self.deferred_updates.add(end_deferral)
        bpy.app.timers.register(end_deferral, persistent=True)

    @contextlib.contextmanager
    def attribute_changes_to(self, actor: ChangeSource) -> Iterator[None]:
        with contextlib.ExitStack() as exit_stack:
            patch_attributes(exit_stack, self, actor=actor)
            yield

    def record_edits(self, uids: Iterable[int]) -> None:
        self.revision += 1
        self.edit_revisions.update(dict.fromkeys(uids, self.revision))

    def begin_call(self, client_id: str) -> None:
        self.register_handlers()
        self.client_id = client_id

    def add_undo_listener(self, method: Callable[[], None]) -> None:
        """Call the bound `method` after each undo, redo or load, for as long as its object exists."""
        self.undo_listeners.append(weakref.WeakMethod(method))

    def invalidate_visibility(self) -> None:
        self.visible_uids = None

    def record_external_change(self) -> None:
        """Record that our undo steps no longer lead to the current scene."""
        self.external_change_count += 1
        self.is_undo_step_current = False

    def record_untracked_change(self) -> None:
        """Record that the scene may have a change that none of our undo steps holds."""
        self.has_external_activity = True

    def clear_tags(self) -> None:
        self.tagged_uids.clear()
        self.edited_geometry_uids.clear()

    def set_file_stamp(self, stamp: object) -> None:
        self.file_stamp = stamp

    def are_all_objects_visible(self) -> bool:
        return bool(self.baseline and len(self.baseline.visible_uids) == len(self.baseline.names.get("objects", ())))

    def record_unsaved_change(self) -> None:
        self.has_unsaved_agent_edits = True
        self.changed_since_save = True

    def detect_external_changes(self, force_snapshot: bool = False) -> SceneSnapshot:
        """Record any external change, and return a snapshot of the current scene.

        An edit that triggered no handler and pushed no undo step is detected only with `force_snapshot`.
        """
        stack = None if bpy.app.background else read_undo_stack()
        has_activity = self.has_external_activity or bool(stack and stack.active != self.baseline_undo_step)
        if self.baseline and not has_activity and not force_snapshot:
            return self.baseline
        if has_activity:
            self.visible_uids = None
        snapshot = self.take_snapshot()
        has_changed = self.baseline is not None and not snapshot.has_same_state(self.baseline)
        if has_activity or has_changed:
            self.record_external_change()
            self.changed_since_save |= has_changed
        self.baseline = snapshot
        self.has_external_activity = False
        if stack:
            self.baseline_undo_step = stack.active
        return snapshot

    def update_baseline(self, is_undo_step_current: bool, snapshot: SceneSnapshot | None = None) -> SceneSnapshot:
        """Make `snapshot`, or else a new one, the baseline, so that the changes up to now do not count as external."""
        stack = read_undo_stack()
        self.baseline = (snapshot or self.take_snapshot())._replace(revision=self.revision)
        self.baseline_undo_step = stack.active if stack else ""
        self.is_undo_step_current = is_undo_step_current and bool(self.baseline_undo_step)
        return self.baseline

    def take_snapshot(self) -> SceneSnapshot:
        names = {}
        flag_bits = {}
        for data_collection in get_data_collection_names():
            datablocks = getattr(bpy.data, data_collection)
            keys = datablocks.keys()
            if not keys:
                continue
            read_column = functools.partial(read_property_array, datablocks, count=len(keys))
            uids = read_column("session_uid", "i4").tolist()
            baseline_names = self.baseline.names.get(data_collection, {}) if self.baseline else {}
            is_unchanged = uids == list(baseline_names) and keys == list(baseline_names.values())
            names[data_collection] = baseline_names if is_unchanged else dict(zip(uids, keys))
            flags = ["use_fake_user"]
            if data_collection == "objects":
                flags += ["hide_viewport", "hide_render"]
            flag_bits[data_collection] = np.packbits([read_column(flag, "?") for flag in flags], axis=0).tobytes()
        if self.visible_uids is None:
            self.visible_uids = frozenset(obj.session_uid for obj in get_visible_objects())
        visible_uids = self.visible_uids
        content_signatures = read_content_signatures()
        object_count = len(names.get("objects", ()))
        matrices = read_property_array(get_blend_data().objects, "matrix_basis", "f4", 16, object_count).tobytes()
        return SceneSnapshot(
            names, flag_bits, matrices, visible_uids, content_signatures, read_context_state(), self.revision
        )

    def get_uids_edited_since(self, snapshot: SceneSnapshot) -> set[int]:
        return {uid for uid, revision in self.edit_revisions.items() if revision > snapshot.revision}

    def is_unsaved(self) -> bool:
        """Return whether the agent has changed the scene since the last save, or Blender marks the file as modified."""
        return self.has_unsaved_agent_edits or (not bpy.app.background and bpy.data.is_dirty)

    def has_unsaved_work(self) -> bool:
        """As `is_unsaved`, but also count dirty images and external edits that Blender's flag misses."""
        return self.is_unsaved() or self.changed_since_save or bool(get_dirty_images())


def make_persistent_handler(method: Callable[..., None]) -> Callable[..., None]:
    """Wrap `method` in a handler that survives a file load. Blender supports that only for plain functions."""

    @uninterruptible
    def handler(first: Rna, second: Rna = None) -> None:
        method(first, second)

    handlers: Rna = bpy.app.handlers
    handlers.persistent(handler)
    return handler


def compute_scene_checksum(scene: Rna) -> str:
    """Return a checksum of the settings of `scene`. Its depsgraph tag is also set by many unrelated changes."""
    structs = [scene, scene.render, scene.render.image_settings, scene.eevee, scene.unit_settings, scene.view_settings]
    pointers = [getattr(scene, name) for name in get_property_layout(scene.bl_rna).pointers]
    structs += [pointer for pointer in pointers if isinstance(pointer, bpy.types.PropertyGroup)]  # add-on settings
    values = [
        getattr(owner, name)
        for owner in structs
        for name in get_property_layout(owner.bl_rna).scalars
        if name != "frame_current"
    ]
    strips = scene.sequence_editor.strips_all if scene.sequence_editor else []
    values += [summarize_value(scene.camera), summarize_value(scene.world), len(scene.timeline_markers), len(strips)]
    return str(hash(repr(values)))


def read_content_signatures() -> dict[int, str]:
    """Return `SceneSnapshot.content_signatures` for the open file."""
    checksums = {scene.session_uid: compute_scene_checksum(scene) for scene in get_blend_data().scenes}
    checksums |= {text.session_uid: str(hash(text.as_string())) for text in get_blend_data().texts}
    owners = filter(bpy.types.bpy_struct.items, iterate_datablocks())
    values = {owner.session_uid: repr(properties) for owner in owners if (properties := read_custom_properties(owner))}
    values |= {uid: checksum + values.get(uid, "") for uid, checksum in checksums.items()}
    return values


def read_context_state() -> tuple[object, ...]:
    """Return `SceneSnapshot.context_state` for the open file."""
    scene = get_scene()
    objects = get_view_layer().objects
    selected_names = sorted(objects.selected.keys())
    return scene.name, scene.frame_current, get_object_mode(), summarize_value(objects.active), selected_names


change_tracker = ChangeTracker()


def find_changed_uids(old: SceneSnapshot, new: SceneSnapshot) -> set[int]:
    """Return the uids of the datablocks that differ between `old` and `new` in anything but their names."""
    changed_uids = {uid for uid, _ in old.content_signatures.items() ^ new.content_signatures.items()}
    if old.visible_uids is not new.visible_uids:
        changed_uids |= old.visible_uids ^ new.visible_uids
    for data_collection in old.names.keys() & new.names.keys():
        old_names, new_names = old.names[data_collection], new.names[data_collection]
        old_flags, new_flags = old.flag_bits[data_collection], new.flag_bits[data_collection]
        if old_flags != new_flags or old_names is not new_names:
            changed_uids.update(uid for uid, _ in set(zip(new_names, new_flags)) - set(zip(old_names, old_flags)))
    uids, old_matrices, new_matrices = pair_object_matrices(old, new)
    is_transformed = (old_matrices.view("i4") != new_matrices.view("i4")).any(1)
    return changed_uids | set(uids[is_transformed].tolist())


def pair_object_matrices(old: SceneSnapshot, new: SceneSnapshot) -> tuple[Array, Array, Array]:
    """Return the uids (n,) of the objects in both snapshots, and their matrices (n, 16) in `old` and in `new`."""
    old_names, new_names = (snapshot.names.get("objects", {}) for snapshot in (old, new))
    old_matrices, new_matrices = (np.frombuffer(snapshot.matrices, "f4").reshape(-1, 16) for snapshot in (old, new))
    new_uids = np.fromiter(new_names, "i8")
    if old_names is new_names:
        return new_uids, old_matrices, new_matrices
    uids, old_rows, new_rows = np.intersect1d(np.fromiter(old_names, "i8"), new_uids, return_indices=True)
    return uids, old_matrices[old_rows], new_matrices[new_rows]


class SnapshotDiff:
    """The differences between two snapshots: objects by name, and other datablocks by count."""

    MAX_LISTED_NAMES = 100

    def __init__(self) -> None:
        self.object_names: dict[str, list[str]] = {"added": [], "removed": [], "changed": []}
        self.renamed: dict[str, str] = {}  # new object names by old name
        self.datablock_counts: dict[str, dict[str, int]] = {}  # by data collection and change type

    def add_names(self, data_collection: str, change_type: str, names: Iterable[str]) -> None:
        sorted_names = sorted(names)
        if data_collection == "objects":
            self.object_names[change_type] += sorted_names
        elif sorted_names:
            self.datablock_counts.setdefault(data_collection, {})[change_type] = len(sorted_names)

    def add_renames(self, data_collection: str, new_names: dict[str, str]) -> None:
        if data_collection == "objects":
            self.renamed |= new_names
        else:
            self.add_names(data_collection, "renamed", new_names)

    def is_empty(self) -> bool:
        return not (any(self.object_names.values()) or self.renamed or self.datablock_counts)

    def to_fields(self, truncator: ResponseTruncator, path: str = "changes") -> Json:
        """Return the value of the response field `path`."""
        fields = {
            change_type: truncator.take_first(names, self.MAX_LISTED_NAMES, f"{path}.{change_type}")
            for change_type, names in self.object_names.items()
        }
        renamed = dict(truncator.take_first(list(self.renamed.items()), self.MAX_LISTED_NAMES, f"{path}.renamed"))
        return omit_empty(**fields, renamed=renamed, data=self.datablock_counts)


def diff_snapshots(
    old: SceneSnapshot, new: SceneSnapshot, tagged_uids: Iterable[int] = (), confirmed_uids: Iterable[int] = ()
) -> SnapshotDiff:
    """Compare `old` with `new`. The depsgraph has tagged `tagged_uids`, and `confirmed_uids` are known to differ.

    Geometry that is only tagged counts as changed if there is no other difference.
    """
    diff = SnapshotDiff()
    changed_uids = find_changed_uids(old, new).union(confirmed_uids)
    candidate_uids = changed_uids.union(tagged_uids)
    candidate_names = {}
    for data_collection in sorted(old.names.keys() | new.names.keys()):
        old_names = old.names.get(data_collection, {})
        new_names = new.names.get(data_collection, {})
        if old_names is not new_names:
            diff.add_names(data_collection, "added", (new_names[uid] for uid in new_names.keys() - old_names.keys()))
            diff.add_names(data_collection, "removed", (old_names[uid] for uid in old_names.keys() - new_names.keys()))
            renames = {name: new_names[uid] for uid, name in old_names.items() if new_names.get(uid, name) != name}
            diff.add_renames(data_collection, renames)
        uids = [uid for uid in candidate_uids if uid in old_names and uid in new_names]
        if data_collection not in ("scenes", "collections"):
            candidate_names[data_collection] = [new_names[uid] for uid in uids]
        if data_collection in INDIRECTLY_TAGGED_COLLECTIONS:
            uids = [uid for uid in uids if uid in changed_uids]
        diff.add_names(data_collection, "changed", (new_names[uid] for uid in uids))
    if diff.is_empty():
        for data_collection, names in candidate_names.items():
            diff.add_names(data_collection, "changed", names)
    return diff


def describe_external_changes(old: SceneSnapshot, new: SceneSnapshot, truncator: ResponseTruncator) -> Json:
    """Return the response field `meanwhile`: the changes from `old` to `new`, with translations in world space."""
    if old.revision == new.revision and old.has_same_state(new):
        return {}
    uids, old_matrices, new_matrices = pair_object_matrices(old, new)
    translations = (new_matrices - old_matrices)[:, 12:15]
    moved_rows = np.flatnonzero(abs(translations).max(1, initial=0) > 1e-6).tolist()
    moved = {}
    for row in truncator.take_first(moved_rows, SnapshotDiff.MAX_LISTED_NAMES, "meanwhile.moved"):
        name = new.names["objects"][uids[row]]
        obj = get_blend_data().objects.get(name)
        to_world = obj.parent.matrix_world @ obj.matrix_parent_inverse if obj and obj.parent else mathutils.Matrix()
        moved[name] = round_values(np.array(to_world)[:3, :3] @ translations[row])
    diff = diff_snapshots(old, new, change_tracker.get_uids_edited_since(old))
    return diff.to_fields(truncator, "meanwhile") | omit_empty(moved=moved)


def compute_scene_fingerprint() -> str:
    """Return a checksum of the objects, their transforms and their sizes, to compare a replay with its recording."""
    rows = []
    for obj in get_blend_data().objects:
        vertex_count = len(getattr(obj.data, "vertices", ()))
        rows.append((obj.name, obj.type, vertex_count, len(obj.modifiers), round_values(np.array(obj.matrix_basis), 3)))
    return f"{zlib.crc32(ascii(rows).encode()):08x}"


# ---------------------------------------- Client and call state ----------------------------------------
# There is one ClientState per client, and one CallContext per request. No call changes anything before
# `check_preconditions` has passed.

RECOVERY_DIRECTORY = os.path.join(DATA_DIRECTORY, "recovery")


class ClientState:
    """The Blender-side state of one client."""

    def __init__(self, client_id: str) -> None:
        self.client_id = client_id
        self.last_snapshot: SceneSnapshot | None = None  # the scene as of its last response
        self.last_load_count = 0
        self.written_file_stamps: dict[str, object] = {}  # of the files that it may overwrite, by real path
        self.namespace: Any = None  # the ScriptNamespace of its scripts

    def set_namespace(self, namespace: object) -> None:
        self.namespace = namespace

    def record_reported_state(self) -> None:
        """Make the tracker's baseline the state from which this client's next `meanwhile` is computed."""
        self.last_snapshot = change_tracker.baseline
        self.last_load_count = len(change_tracker.load_client_ids)

    def record_written_file(self, path: str) -> None:
        self.written_file_stamps[os.path.realpath(path)] = get_file_stamp(path)

    def is_last_writer(self, path: str) -> bool:
        """Return whether this client wrote the file `path`, and the file has not changed since."""
        return os.path.isfile(path) and self.written_file_stamps.get(os.path.realpath(path)) == get_file_stamp(path)


def get_blender_identity() -> BlenderIdentity:
    # The name of Blender's temporary directory differs at every start.
    instance_id = f"{os.getpid()}-{zlib.crc32(os.fsencode(bpy.app.tempdir)):08x}"
    load_count = len(change_tracker.load_client_ids)
    has_unsaved_changes = change_tracker.has_unsaved_agent_edits
    return BlenderIdentity(instance_id, load_count, bpy.data.filepath, has_unsaved_changes, RECOVERY_DIRECTORY)


class CallContext:
    """The state of one request, which each Blender-side operation receives as its first argument."""

    def __init__(self, request: RpcRequest, client: ClientState, is_cancelled: Callable[[], bool]) -> None:
        self.request = request
        self.client = client
        self.is_cancelled = is_cancelled
        self.known_identity = request.known_identity  # None once the response names the open file
        self.truncator = ResponseTruncator()
        self.script_source = ""  # of a script that was passed by path
        self.pushed_undo_step = False
        self.is_intermediate = False

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled():
            raise ToolError("The call was cancelled. Nothing was changed.")

    def mark_intermediate(self) -> None:
        """Record that the client never receives this response, so that `meanwhile` is reported in a later one."""
        self.is_intermediate = True

    def record_undo_step(self) -> None:
        self.pushed_undo_step = True

    def record_script_source(self, source: str) -> None:
        self.script_source = source

    def accept_open_file(self) -> None:
        """Record that the response names the open file, so that the client needs no warning of a mismatch."""
        self.known_identity = None

    def describe_file_mismatch(self) -> str:
        """Return a message if the Blender process or the open file is not the one that the client knows, else ""."""
        expected = self.known_identity
        if not expected:
            return ""
        actual = get_blender_identity()
        expected_file = describe_filepath(expected.filepath)
        actual_file = describe_filepath(actual.filepath)
        if expected.instance_id != actual.instance_id:
            return f"Another Blender now answers. It has {actual_file} open, and you were working on {expected_file}."
        load_client_ids = change_tracker.load_client_ids[expected.load_count :]
        is_loaded_by_others = any(client_id != self.client.client_id for client_id in load_client_ids)
        if is_loaded_by_others and not (actual.filepath and is_same_file(actual.filepath, expected.filepath)):
            return f"Somebody has opened {actual_file} since your last call. You were working on {expected_file}."
        return ""

    def raise_if_user_busy(self) -> None:
        operation_name = get_active_modal_operation()
        if operation_name:
            raise ToolError(
                f"Nothing ran: the user is in the middle of {operation_name!r} in Blender. Try again shortly."
            )
        if not bpy.app.background and any(map(has_text_cursor, get_windows())):
            raise ToolError(
                "Nothing ran: the user is typing in a field in Blender. Try again shortly, or ask them to press "
                "Enter or Esc there."
            )

    def check_preconditions(self) -> None:
        """Raise ToolError if the user is busy, or if the client does not know the open file, which the error names."""
        self.raise_if_user_busy()
        mismatch = self.describe_file_mismatch()
        self.accept_open_file()
        if mismatch:
            raise ToolError(f"Nothing ran. {mismatch} If that is the scene to change, send the call again.")


def get_active_modal_operation() -> str:
    """Return the name of the user's running operation, or "". An edit, an undo or a save during one can crash Blender.

    Viewport navigation does not count.
    """
    for window in get_windows():
        for modal_operator in window.modal_operators:
            is_python_operator = hasattr(modal_operator, "modal")  # such an operator may be idle for hours
            is_blocking = modal_operator.bl_options & {"BLOCKING", "GRAB_CURSOR"}
            is_navigation = re.match(
                r"VIEW(2D_OT_|3D_OT_(rotate|move|zoom|dolly|view_|ndof))", modal_operator.bl_idname
            )
            if (is_blocking or not is_python_operator) and not is_navigation:
                return str(modal_operator.name)
    if bpy.app.is_job_running("RENDER") or bpy.app.is_job_running("OBJECT_BAKE"):
        return "Render"
    return describe_field_drag()


def describe_field_drag() -> str:
    """Return "dragging" and the data path of the number field that the user is dragging, or "".

    A drag runs no operator. It shows as edits without an undo step, to the datablock of the active field.
    """
    stack = read_undo_stack() if change_tracker.unpushed_uids and not bpy.app.background else None
    if not stack or stack.active != change_tracker.external_edit_undo_step:
        return ""
    context: Rna = bpy.context
    for window in get_windows():
        regions = [(area, region) for area in window.screen.areas for region in area.regions]
        for area, region in regions:
            with context.temp_override(window=window, area=area, region=region):
                if context.property and context.property[0].session_uid in change_tracker.unpushed_uids:
                    return f"dragging {context.property[1]}"
    return ""


# ======================================== Scene copies (audit) ========================================
# Writes .blend files: verified saves, copies for rollback and for workers, recovery copies and checkpoints.

# ---------------------------------------- Writing and opening copies ----------------------------------------
# A copy is a plain .blend file that holds the whole scene, including unsaved pixels. Writing one leaves the scene
# unchanged. Restoring one keeps the path of the open file, and does not write to that file.


def rebase_paths(exit_stack: contextlib.ExitStack, directory: str) -> bool:
    """Make the relative paths of images and libraries start at `directory`, until `exit_stack` closes.

    Return whether other relative paths remain. Blender can remap all paths for a copy, but that resets physics caches.
    """
    rebased_paths = set()
    for datablock in (*get_blend_data().images, *get_blend_data().libraries):
        if datablock.filepath.startswith("//") and not datablock.library:
            exit_stack.callback(set_file_path, datablock, datablock.filepath)
            set_file_path(datablock, make_blend_relative_path(bpy.path.abspath(datablock.filepath), directory))
            rebased_paths.add(datablock.filepath)
    return any(path.startswith("//") and path not in rebased_paths for path in bpy.utils.blend_paths(local=True))


def make_blend_relative_path(path: str, directory: str) -> str:
    try:
        return "//" + os.path.relpath(path, directory)
    except ValueError:  # it is on another drive
        return path


def is_complete_blend(path: str) -> bool:
    """Return whether the .blend file `path` is not truncated. Blender ignores write errors when it compresses."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        is_compressed = file.read(7) != b"BLENDER"
        file.seek(max(size - 32, 0))
        tail = file.read().rjust(32)
        if not is_compressed:
            return b"ENDB" in tail
        frame_count, _, magic = struct.unpack("<IBI", tail[-9:])  # the footer of Zstandard's seekable format
        table_size = 8 * frame_count + 17
        if magic != 0x8F92EAB1 or table_size > size:
            return False
        file.seek(size - table_size + 8)
        frame_sizes = struct.unpack(f"<{2 * frame_count}I", file.read(8 * frame_count))[::2]
    return bool(sum(frame_sizes) + table_size == size)


@contextlib.contextmanager
def replace_verified(path: str, backup_count: int = 0) -> Iterator[None]:
    """Let Blender write a .blend to `path`. The old content is released only once the new file has been verified.

    Blender takes its file path from the save, so it cannot write a draft instead. A second link keeps the old content,
    which then becomes the first of `backup_count` backups. Raises ToolError, with the old file in place, on failure.
    """
    previous_path = f"{path}.{os.urandom(4).hex()}.previous"
    previous_stamp = get_file_stamp(path)
    try:
        if previous_stamp:
            link_or_copy(path, previous_path)
        try:
            with contextlib.ExitStack() as exit_stack:
                patch_preferences(exit_stack, get_preferences().filepaths, save_version=0)
                yield
        except RuntimeError as error:  # an operator also raises for a non-fatal error report, as from packing
            if get_file_stamp(path) == previous_stamp:
                raise
            print(error, file=sys.stderr)
        if get_file_stamp(path) == previous_stamp:  # the operator was cancelled, or has only opened a dialog
            return
        if not is_complete_blend(path):
            if previous_stamp:
                os.replace(previous_path, path)
            else:
                os.remove(path)
            raise OSError("the file was truncated, as on a full disk")
        backups = [previous_path, *(f"{path}{number}" for number in range(1, backup_count + 1))]
        for newer, older in reversed(list(zip(backups, backups[1:]))):
            if previous_stamp and os.path.exists(newer):
                os.replace(newer, older)
    except (OSError, RuntimeError) as error:
        cause = str(error).strip().removeprefix("Error: ")
        raise ToolError(f"Could not write {path}: {cause}. The scene and any earlier file are unchanged.") from None
    finally:
        if os.path.exists(previous_path) and get_file_stamp(path):
            os.remove(previous_path)


def link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # exFAT and some network shares have no hard links
        shutil.copy2(source, destination)


def write_blend(path: str, copy: bool, **options: Any) -> None:
    """Call Blender's save operator, so that relative paths stay valid. Call this within `replace_verified`."""
    directory = os.path.dirname(path)
    os.makedirs(directory, exist_ok=True)
    with override_window_context(), contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as exit_stack:
        needs_remap = directory != os.path.dirname(bpy.data.filepath)
        if needs_remap and copy:
            needs_remap = rebase_paths(exit_stack, directory)
        if needs_remap:
            exit_stack.close()  # Blender remaps the original paths instead
            image_undo_guard.record_edit_steps(has_edit=True)
        bpy.ops.wm.save_as_mainfile(filepath=path, copy=copy, relative_remap=needs_remap, **options)


def substitute_dirty_images(exit_stack: contextlib.ExitStack) -> None:
    """Replace each dirty image by a packed copy until `exit_stack` closes. Blender saves only packed pixels.

    Packing and unpacking the image itself would make Blender discard its pixels at the next undo.
    """
    for image in get_dirty_images():
        if image.source == "TILED" or image.library:  # Python can access only the first tile, so these stay packed
            pack_pixels(image)
            continue
        substitute = image.copy()
        exit_stack.callback(get_blend_data().images.remove, substitute)
        ensure_image_buffer(substitute, tuple(image.size))
        substitute.pixels.foreach_set(read_image_pixels(image))
        pack_pixels(substitute)
        substitute.use_fake_user = image.use_fake_user
        name = image.name
        patch_attributes(exit_stack, image, use_fake_user=False, name=f"Painted {image.session_uid}")
        patch_attributes(exit_stack, substitute, name=name)
        image.user_remap(substitute)
        exit_stack.callback(substitute.user_remap, image)


def write_blend_copy(path: str, keep_unused: bool = True) -> None:
    """Write an uncompressed copy of the open file to `path`. `keep_unused` includes datablocks that have no users."""
    with replace_verified(path), contextlib.ExitStack() as exit_stack:
        substituted_images = {image for image in get_dirty_images() if image.source != "TILED"}
        substitute_dirty_images(exit_stack)
        patch_preferences(exit_stack, get_preferences().filepaths, file_preview_type="NONE")  # a preview is slow
        if keep_unused:
            for datablock in iterate_datablocks():
                if not datablock.users and not datablock.library and datablock not in substituted_images:
                    datablock.use_extra_user = True  # Blender omits a datablock that has no user
                    exit_stack.callback(setattr, datablock, "use_extra_user", False)
        write_blend(path, copy=True, compress=False)


def has_relative_paths() -> bool:
    return any(path.startswith("//") for path in bpy.utils.blend_paths(packed=True))


def open_copy_as(copy_path: str, path: str) -> None:
    """Open `copy_path` as if it were the file at `path`. With an empty `path`, the scene is untitled."""
    use_scripts = is_autoexec_enabled()
    with override_window_context():
        bpy.ops.wm.open_mainfile(filepath=copy_path, load_ui=False, use_scripts=use_scripts)
    with contextlib.ExitStack() as exit_stack:
        # Blender remaps every type of relative path only for the directory that it saves into.
        directory = os.path.dirname(path)
        if not has_relative_paths() or not os.access(directory, os.W_OK):
            directory = exit_stack.enter_context(temporary_directory())
            with override_window_context(), contextlib.redirect_stdout(io.StringIO()):
                bpy.ops.file.make_paths_absolute()
        draft_path = os.path.join(directory, f".restore-{os.urandom(4).hex()}.blend")
        write_blend_copy(draft_path)
        exit_stack.callback(os.remove, draft_path)
        if path:
            set_recovery_path(draft_path, path)
            patch_preferences(exit_stack, get_preferences().filepaths, use_load_ui=False)
            with override_window_context():
                bpy.ops.wm.recover_auto_save(filepath=draft_path, use_scripts=use_scripts)
        else:
            with override_window_context():
                bpy.ops.wm.read_homefile(filepath=draft_path, load_ui=False)
    if bpy.data.filepath != path:
        raise ToolError(f"The scene was restored, but its file path was not. Save it with blender_save, path={path!r}.")


def set_file_path(datablock: Rna, path: str) -> None:
    """Set the file path of `datablock` without reloading it, as assigning an image's `filepath` would."""
    setattr(datablock, "filepath_raw" if isinstance(datablock, bpy.types.Image) else "filepath", path)


class WorkerScene(NamedTuple):
    """A copy of the open file for a Worker."""

    path: str
    scene_name: str
    use_scripts: bool


def write_worker_scene(worker: Worker, include_unkeyed_edits: bool) -> WorkerScene:
    """Copy the open file, and its baked physics, into the directory of `worker`."""
    name = os.path.basename(bpy.data.filepath) or "untitled.blend"
    path = os.path.join(worker.directory, name)
    with preserve_unkeyed_edits(include_unkeyed_edits):
        write_blend_copy(path)
    cache_name = "blendcache_" + os.path.splitext(name)[0]  # Blender looks for this directory beside the file
    if bpy.data.filepath and os.path.isdir(resolve_path("//" + cache_name)):
        shutil.copytree(resolve_path("//" + cache_name), os.path.join(worker.directory, cache_name))
    return WorkerScene(path, get_scene().name, is_autoexec_enabled())


def open_worker_scene(worker_scene: Sequence[Any]) -> Rna:
    """In a worker, open a WorkerScene that has arrived as JSON, and return its scene."""
    path, scene_name, use_scripts = worker_scene
    bpy.ops.wm.open_mainfile(filepath=path, load_ui=False, use_scripts=use_scripts)
    return get_blend_data().scenes[scene_name]


def is_autoexec_enabled() -> bool:
    return bool(get_preferences().filepaths.use_scripts_auto_execute and not bpy.app.autoexec_fail)


# ---------------------------------------- Recovery copies and checkpoints ----------------------------------------
# Copies that persist after Blender exits. Recovery copies are written automatically, and older ones are pruned.
# Checkpoints are named, and those of the open file are never evicted, except for a superseded `start`.
#   recovery/<file name>.<timestamp>.<path hash>.<file session id>.blend
#   history/<quoted name>.<path hash>.<file session id>.blend

CHECKPOINT_DIRECTORY = os.path.join(DATA_DIRECTORY, "history")
MAX_RECOVERY_FILES = 40
MAX_STORED_FILES = 500  # applies separately to checkpoints, and to file sessions that have a recovery copy
MAX_DIRECTORY_BYTES = 2 * 2**30  # applies separately to recovery copies and to checkpoints
RECOVERY_IDLE_SECONDS = 1  # a recovery copy is due this long after the last call
RECOVERY_MAX_DELAY_SECONDS = 3  # or this long after a change, if calls continue
RECOVERY_RETRY_SECONDS = 30
BEFORE_RESTORE_CHECKPOINT = "before restore"
START_CHECKPOINT_TTL_SECONDS = 12 * 3600  # a file that is reopened within this time keeps its `start` checkpoint


def get_modification_time(path: str) -> float:
    """Return the modification time of `path`, or 0 if it is missing: another Blender may just have evicted it."""
    try:
        return os.path.getmtime(path)
    except OSError:
        return 0


def format_modification_time(path: str) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(get_modification_time(path)))


def list_blend_files(directory: str, pattern: str = "*") -> list[str]:
    """Return the .blend files in `directory` whose stems match the glob `pattern`, newest first."""
    paths = glob.glob(os.path.join(glob.escape(directory), pattern + ".blend"))
    return sorted(paths, key=get_modification_time, reverse=True)


def prune_recovery_copies(paths: Sequence[str]) -> None:
    """Delete `paths`, sorted newest first, except the newest, the open file, and the oldest per doubling of age."""
    oldest_by_age_bucket = {}
    for path in paths[1:]:
        age_seconds = time.time() - get_modification_time(path)
        oldest_by_age_bucket[int(math.log2(max(age_seconds / 10, 1)))] = path
    evict_paths(paths[1:], max_count=0, max_bytes=0, protected={*oldest_by_age_bucket.values(), bpy.data.filepath})


def evict_recovery_copies(newest_path: str) -> None:
    """Apply the count and size limits to all recovery copies, except `newest_path` and the open file.

    The last copy of a file session may be the only copy of that work. It therefore ranks above all earlier copies, and
    the number of last copies may exceed MAX_RECOVERY_FILES.
    """
    paths = list_blend_files(RECOVERY_DIRECTORY)
    last_path_by_session: dict[tuple[str, ...], str] = {}
    for path in paths:
        session_id_parts = tuple(os.path.basename(path).split(".")[-3:-1])
        if len(session_id_parts) == 2:
            last_path_by_session.setdefault(session_id_parts, path)
    last_paths = set(last_path_by_session.values())
    max_count = min(max(MAX_RECOVERY_FILES, len(last_paths) + 1), MAX_STORED_FILES)
    ranked_paths = sorted(paths, key=lambda path: path not in last_paths)
    evict_paths(ranked_paths, max_count, MAX_DIRECTORY_BYTES, [newest_path, bpy.data.filepath])


def quote_checkpoint_name(name: str) -> str:
    """Return `name` as part of a file name that is unique on a case-insensitive disk."""
    return "".join(
        chr(byte) if re.fullmatch(rb"[a-z0-9 _-]", bytes([byte])) else f"%{byte:02X}" for byte in name.encode()
    )


class CheckpointStore:
    """Writes and lists the checkpoints and recovery copies of the open file.

    A file session lasts from one file load to the next. It continues through a Save As or a checkpoint restore.
    """

    def __init__(self) -> None:
        self.file_session_id = ""
        self.load_count = -1  # as of the start of the file session, or the last restore
        self.path_hash = ""  # of the open file's path, as of the last `sync_with_open_file`
        self.recovery_deadline = math.inf  # the monotonic time by which unsaved work needs a recovery copy
        self.earliest_recovery_time = 0.0
        self.last_call_time = 0.0
        self.recovery_error = ""  # why the last recovery copy failed, until a response has reported it

    def sync_with_open_file(self) -> None:
        """Start a new file session after a load, or rename this session's checkpoints after a Save As."""
        real_path = os.path.realpath(bpy.data.filepath) if bpy.data.filepath else ""
        path_hash = hashlib.sha256(os.fsencode(real_path)).hexdigest()[:10]
        if self.load_count != len(change_tracker.load_client_ids):
            self.load_count = len(change_tracker.load_client_ids)
            # The suffix is random because the load count restarts when the server is upgraded.
            self.file_session_id = f"{get_blender_identity().instance_id}.{os.urandom(3).hex()}"
        elif path_hash != self.path_hash:
            for path in list_blend_files(CHECKPOINT_DIRECTORY, f"*.{self.path_hash}.{self.file_session_id}"):
                os.replace(path, path.replace(f".{self.path_hash}.", f".{path_hash}."))
        self.path_hash = path_hash

    def list_checkpoint_paths(self, name_pattern: str = "*") -> list[str]:
        """Return the open file's checkpoints, of any file session, that match `name_pattern`, newest first."""
        return list_blend_files(CHECKPOINT_DIRECTORY, f"{name_pattern}.{self.path_hash}.*")

    def list_session_recovery_paths(self) -> list[str]:
        return list_blend_files(RECOVERY_DIRECTORY, f"*.{self.file_session_id}")

    def restore_checkpoint(self, path: str) -> None:
        """Replace the scene by the file `path`, keeping the open file's path and the file session."""
        self.sync_with_open_file()
        # A checkpoint does not hold what another program has since written to the open file.
        stamp = get_file_stamp(path) if path == bpy.data.filepath else change_tracker.file_stamp
        open_copy_as(path, bpy.data.filepath)
        change_tracker.set_file_stamp(stamp)
        self.load_count = len(change_tracker.load_client_ids)

    def get_checkpoint_path(self, name: str) -> str:
        self.sync_with_open_file()
        file_name = f"{quote_checkpoint_name(name)}.{self.path_hash}.{self.file_session_id}.blend"
        return os.path.join(CHECKPOINT_DIRECTORY, file_name)

    def create_checkpoint(self, name: str, protected_path: str = "") -> str:
        """Write the checkpoint `name` and return its path. The eviction that follows spares `protected_path`."""
        create_directory(CHECKPOINT_DIRECTORY)
        path = self.get_checkpoint_path(name)
        write_blend_copy(path)
        superseded_paths = set(self.list_checkpoint_paths("start")) - {self.list_checkpoints().get("start")}
        protected = (set(self.list_checkpoint_paths()) - superseded_paths) | {protected_path, bpy.data.filepath}
        evict_paths(list_blend_files(CHECKPOINT_DIRECTORY), MAX_STORED_FILES, MAX_DIRECTORY_BYTES, protected)
        return path

    def create_pre_restore_checkpoint(self, source_path: str) -> tuple[str, str]:
        """Write the checkpoint `before restore`, after renaming an existing one with a numeric suffix.

        Return its path, and the new value of `source_path`, the file to restore, which may be the renamed one.
        """
        existing_path = self.get_checkpoint_path(BEFORE_RESTORE_CHECKPOINT)
        if os.path.exists(existing_path):
            names = (f"{BEFORE_RESTORE_CHECKPOINT} {number}" for number in itertools.count(1))
            unused_path = next(path for path in map(self.get_checkpoint_path, names) if not os.path.exists(path))
            os.replace(existing_path, unused_path)
            if source_path == existing_path:
                source_path = unused_path
        return self.create_checkpoint(BEFORE_RESTORE_CHECKPOINT, protected_path=source_path), source_path

    def pop_recovery_error(self) -> str:
        error = self.recovery_error
        self.recovery_error = ""
        return error

    def ensure_start_checkpoint(self) -> None:
        """Ensure that the scene from before the agent's first change is on disk. Call this before each change."""
        self.sync_with_open_file()
        # This runs on every edit, so it avoids the name quoting of `get_checkpoint_path`.
        if os.path.exists(os.path.join(CHECKPOINT_DIRECTORY, f"start.{self.path_hash}.{self.file_session_id}.blend")):
            return
        start_paths = self.list_checkpoint_paths("start") if bpy.data.filepath else []
        if not start_paths or time.time() - get_modification_time(start_paths[0]) > START_CHECKPOINT_TTL_SECONDS:
            self.create_checkpoint("start")
        elif not self.list_session_recovery_paths() and change_tracker.has_unsaved_work():
            self.write_recovery_copy()

    def list_checkpoints(self) -> dict[str, str]:
        """Return the paths of the checkpoints, the saved file and the recovery copies, by name.

        Of checkpoints with the same name, this file session's or else the newest keeps it. The others get a timestamp.
        """
        self.sync_with_open_file()
        paths_by_name = {}
        for path in sorted(self.list_checkpoint_paths(), key=lambda path: f".{self.file_session_id}.blend" not in path):
            name = urllib.parse.unquote(os.path.basename(path).partition(".")[0])
            if name in paths_by_name:
                name = f"{name} {format_modification_time(path)}"
            paths_by_name[name] = path
        if os.path.isfile(bpy.data.filepath):
            paths_by_name["saved"] = bpy.data.filepath
        recovery_paths = list_blend_files(RECOVERY_DIRECTORY, f"*.{self.path_hash}.*")
        for path in recovery_paths + self.list_session_recovery_paths():
            paths_by_name.setdefault(format_modification_time(path), path)
        return paths_by_name

    def write_recovery_copy(self) -> str:
        """Write a recovery copy, delete redundant older ones, and return its path."""
        self.sync_with_open_file()
        create_directory(RECOVERY_DIRECTORY)
        stem = os.path.splitext(os.path.basename(bpy.data.filepath))[0][:40] or "untitled"
        timestamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() // 10**6 % 1000:03}"
        path = os.path.join(RECOVERY_DIRECTORY, f"{stem}.{timestamp}.{self.path_hash}.{self.file_session_id}.blend")
        write_blend_copy(path)
        prune_recovery_copies(self.list_session_recovery_paths())
        evict_recovery_copies(newest_path=path)
        return path

    def record_call_end(self) -> None:
        self.last_call_time = time.monotonic()

    def record_change(self) -> None:
        """Mark the file as unsaved, and schedule a recovery copy."""
        change_tracker.record_unsaved_change()
        mark_file_dirty()
        self.recovery_deadline = min(self.recovery_deadline, time.monotonic() + RECOVERY_MAX_DELAY_SECONDS)

    def write_recovery_if_due(self, force: bool = False) -> float | None:
        """Between calls, write a pending recovery copy if it is due or if `force` is set.

        Return the seconds until the next check, or None if no copy is pending.
        """
        if not change_tracker.has_unsaved_agent_edits or self.recovery_deadline == math.inf:
            self.recovery_deadline = math.inf
            return None
        if get_active_modal_operation():
            return 0.5
        # Blender clears its flag only after the call that saved, even if that call made further edits.
        mark_file_dirty()
        start_time = time.monotonic()
        idle_time = self.last_call_time + RECOVERY_IDLE_SECONDS
        due_time = max(min(idle_time, self.recovery_deadline), self.earliest_recovery_time)
        if start_time < due_time and not force:
            return min(due_time - start_time, 1)
        update_view_layer()
        try:
            with change_tracker.attribute_changes_to(ChangeSource.READ_ONLY_CALL):
                size_bytes = os.path.getsize(self.write_recovery_copy())
                update_view_layer()
        except (OSError, RuntimeError, ToolError) as error:
            self.recovery_error = f"Unsaved work has no current recovery copy, so a crash would lose it. {error}"
            self.earliest_recovery_time = start_time + RECOVERY_RETRY_SECONDS
            return RECOVERY_RETRY_SECONDS
        self.recovery_deadline = math.inf
        self.recovery_error = ""
        # Use at most 2% of Blender's time. The size bound keeps one slow write from delaying a small file's next copy.
        self.earliest_recovery_time = start_time + min(50 * (time.monotonic() - start_time), size_bytes / 2e6)
        return None


def mark_file_dirty() -> None:
    """Set `bpy.data.is_dirty`, so that Blender prompts before it quits.

    An undo push sets the flag, and adds no step while the preference `undo_steps` is 0.
    """
    if not bpy.app.background and not bpy.data.is_dirty:
        with contextlib.ExitStack() as exit_stack, override_window_context():
            patch_preferences(exit_stack, get_preferences().edit, undo_steps=0)
            bpy.ops.ed.undo_push()


checkpoint_store = CheckpointStore()


# ======================================== Transactions ========================================
# Makes each mutating call atomic: it is committed as one undo step, or rolled back and verified. This includes the
# state that Blender's undo does not cover.

# ---------------------------------------- State outside undo ----------------------------------------
# What Blender's undo does not restore, or destroys. A StateStore captures, restores and verifies each category.

# The values by owner, such as a scene. None means that the owner does not exist.
StoreState = dict[Any, Optional[PropertyValues]]


class StateStore:
    """One category of state. A captured value holds no reference to Blender's memory, so it survives an undo."""

    label = ""  # names this category in a response
    verifies_owners = True  # False if undo adds and removes the owners, which the snapshot then verifies

    def capture(self) -> StoreState:
        raise NotImplementedError

    def restore(self, expected: StoreState) -> None:
        """Make the state equal to `expected`, as far as possible. Called after Blender's undo."""
        raise NotImplementedError

    def verify(self, expected: StoreState) -> Json:
        """Return the paths that differ from `expected`, by owner."""
        actual = self.capture()
        differences: Json = {}
        for owner in {**expected, **actual}:
            expected_values = expected.get(owner)
            actual_values = actual.get(owner)
            if expected_values is None or actual_values is None:
                if self.verifies_owners and expected_values is not actual_values:
                    differences[self.format_owner(owner)] = "missing" if actual_values is None else "added"
            elif paths := find_changed_paths(expected_values, actual_values):
                differences[self.format_owner(owner)] = summarize_names(paths, 5)
        return differences

    def format_owner(self, owner: Any) -> str:
        return f"{self.label} {getattr(owner, 'name', owner)!r}"


def find_changed_paths(old: PropertyValues, new: PropertyValues) -> list[str]:
    """Return the paths in both `old` and `new` whose values differ. Blender allocates some structs on first use."""
    return [path for path in find_differing_paths(old, new) if path in old and path in new]


def diff_states(old: StoreState, new: StoreState) -> tuple[StoreState, StoreState]:
    """Return the parts of `old` and of `new` that differ."""
    old_part: StoreState = {}
    new_part: StoreState = {}
    for owner in {**old, **new}:
        old_values = old.get(owner)
        new_values = new.get(owner)
        if old_values is None or new_values is None:
            old_part[owner] = old_values
            new_part[owner] = new_values
        elif find_changed_paths(old_values, new_values):
            paths = find_differing_paths(old_values, new_values)
            old_part[owner] = {path: old_values[path] for path in paths if path in old_values}
            new_part[owner] = {path: new_values[path] for path in paths if path in new_values}
    return old_part, new_part


def merge_states(base: StoreState, overrides: StoreState) -> StoreState:
    """Return `base` with the values in `overrides` replaced, path by path."""
    merged = dict(base)
    for owner, values in overrides.items():
        merged[owner] = None if values is None else (base.get(owner) or {}) | values
    return merged


class HandlerStore(StateStore):
    """The functions in `bpy.app.handlers`, by (event, function), except ours."""

    label = "handlers"

    def capture(self) -> StoreState:
        state: StoreState = {}
        for event in get_handler_lists():
            handlers = get_foreign_handlers(event)
            for handler in handlers:
                state[event, id(handler)] = {"handler": handler, "count": handlers.count(handler)}
        return state

    def restore(self, expected: StoreState) -> None:
        actual = self.capture()
        for (event, handler_id), values in {**dict.fromkeys(actual), **expected}.items():
            if values != actual.get((event, handler_id)):
                handlers = get_handler_lists()[event]
                handlers[:] = [handler for handler in handlers if id(handler) != handler_id]
                if values:
                    handlers += [values["handler"]] * values["count"]


class DriverNamespaceStore(StateStore):
    label = "driver_namespace"

    def capture(self) -> StoreState:
        # The id is part of the owner, so that values are never compared: `==` on an arbitrary object can raise.
        return {(name, id(value)): {"value": (value,)} for name, value in bpy.app.driver_namespace.items()}

    def restore(self, expected: StoreState) -> None:
        bpy.app.driver_namespace.clear()
        for (name, _), values in expected.items():
            if values:
                (bpy.app.driver_namespace[name],) = values["value"]


class TimerStore(StateStore):
    """Blender cannot list its timers, so this holds those that a script has registered or unregistered."""

    label = "timers"

    def __init__(self) -> None:
        self.timers: list[Callable[..., Any]] = []

    def watch(self, timer: Callable[..., Any]) -> StoreState:
        """Include `timer` in later captures. Return its current state if it was not included before."""
        if not callable(timer) or any(timer is watched for watched in self.timers):
            return {}
        self.timers.append(timer)
        return {id(timer): {}} if bpy.app.timers.is_registered(timer) else {}

    def capture(self) -> StoreState:
        return {id(timer): {} for timer in self.timers if bpy.app.timers.is_registered(timer)}

    def restore(self, expected: StoreState) -> None:
        for timer in self.timers:
            if expected.get(id(timer)) is None:
                unregister_timer(timer)
            elif not bpy.app.timers.is_registered(timer):
                bpy.app.timers.register(timer)


def unregister_timer(timer: Callable[..., Any]) -> None:
    if bpy.app.timers.is_registered(timer):
        bpy.app.timers.unregister(timer)


class LinkedDataStore(StateStore):
    """Undo neither unlinks a datablock nor reloads it. Users cannot edit linked data, so checksums are cached."""

    label = "linked"

    def __init__(self) -> None:
        self.checksums: dict[tuple[int, object], int] = {}  # by session_uid and the library file's stamp

    def list_datablocks(self) -> list[Rna]:
        if not get_blend_data().libraries:
            return []
        return [datablock for datablock in iterate_datablocks() if datablock.library and not datablock.is_editable]

    def invalidate(self, uids: Container[int] | None = None) -> None:
        """Make the next capture read the datablocks in `uids` again, or all of them."""
        self.checksums = {
            key: value for key, value in self.checksums.items() if uids is not None and key[0] not in uids
        }

    def capture(self) -> StoreState:
        stamps = {library: get_file_stamp(bpy.path.abspath(library.filepath)) for library in get_blend_data().libraries}
        checksums: dict[tuple[int, object], int] = {}
        state: StoreState = {}
        for datablock in self.list_datablocks():
            key = datablock.session_uid, stamps[datablock.library]
            checksums[key] = self.checksums[key] if key in self.checksums else self.compute_checksum(datablock)
            state[DatablockKey.from_datablock(datablock)] = {"content": checksums[key]}
        self.checksums = checksums
        return state

    def compute_checksum(self, datablock: Rna) -> int:
        """Hash the stored values of `datablock`, except those that evaluation or linking writes."""
        if isinstance(datablock, bpy.types.Image):
            return hash((datablock.filepath_raw, datablock.source))
        values = serialize_datablock(datablock)
        animated_paths = [path.rpartition(".")[0] or path for path in list_animated_paths(datablock)]
        excluded_prefixes = ("use_fake_user", "pose.", *animated_paths)
        return hash(repr([(path, value) for path, value in values.items() if not path.startswith(excluded_prefixes)]))

    def restore(self, expected: StoreState) -> None:
        actual = self.capture()
        added = [key for key in actual if expected.get(key) is None]
        bpy.data.batch_remove([key.resolve() for key in added])
        changed = [key for key, values in expected.items() if values and values != actual.get(key)]
        for library in get_blend_data().libraries.values():
            if any(key.library == library.name for key in changed):
                library.reload()
                self.invalidate()
            elif any(key.library == library.name for key in added) and not library.users_id:
                get_blend_data().libraries.remove(library)


def list_animated_paths(datablock: Rna) -> list[str]:
    """Return the paths from `datablock` that an F-curve or a driver writes, including those of its node tree."""
    paths = []
    for prefix, owner in (("", datablock), ("node_tree.", getattr(datablock, "node_tree", None))):
        drivers = getattr(getattr(owner, "animation_data", None), "drivers", ())
        for fcurve in (*get_fcurves(owner, include_nla_strips=True), *drivers):
            # A custom property, `["size"]`, becomes `[]`. A socket, `nodes["A"].inputs[0]`, becomes `nodes["A"].[]`.
            paths.append(prefix + re.sub(r'^\[".*|\.(in|out)puts\[.*', "[]", fcurve.data_path).replace("][]", "].[]"))
    return paths


class SimulationStore(StateStore):
    """Undo clears unbaked physics caches, so the scene is simulated again up to the current frame."""

    def capture(self) -> StoreState:
        scene = get_scene()
        if scene.frame_current <= scene.frame_start:
            return {}
        return {index: {"info": cache.info} for index, cache in enumerate(get_unbaked_point_caches())}

    def restore(self, expected: StoreState) -> None:
        scene = get_scene()
        if any(expected.values()) and self.capture() != expected:
            for frame in range(scene.frame_start, scene.frame_current + 1):
                scene.frame_set(frame)

    def verify(self, expected: StoreState) -> Json:
        return {}  # a cache is derived data, and its frames after the current one are not rebuilt


class ModeStore(StateStore):
    """An undo step that holds the whole file leaves Edit Mode, and turns Dyntopo off."""

    label = "mode"

    def capture(self) -> StoreState:
        mode = get_object_mode()
        uses_dyntopo = mode == "SCULPT" and get_view_layer().objects.active.use_dynamic_topology_sculpting
        return {"active object": {"mode": mode, "dyntopo": uses_dyntopo}}

    def restore(self, expected: StoreState) -> None:
        values = expected["active object"] or {}
        set_object_mode(values["mode"])
        if values["dyntopo"] and get_object_mode() == "SCULPT" and self.capture() != expected:
            with override_window_context(use_viewport=True):
                bpy.ops.sculpt.dynamic_topology_toggle()


class AutoPackStore(StateStore):
    label = "bpy.data"

    def capture(self) -> StoreState:
        return {"use_autopack": {"value": get_blend_data().use_autopack}}

    def restore(self, expected: StoreState) -> None:
        get_blend_data().use_autopack = (expected["use_autopack"] or {})["value"]


class ToolSettingsStore(StateStore):
    """The tool settings and the 3D cursor of each scene, by session_uid."""

    label = "scene"
    verifies_owners = False

    def capture(self) -> StoreState:
        return {scene.session_uid: self.read_values(scene) for scene in get_blend_data().scenes if not scene.library}

    def read_values(self, scene: Rna) -> PropertyValues:
        return read_struct_values(scene.tool_settings, "tool_settings.") | read_struct_values(scene.cursor, "cursor.")

    def restore(self, expected: StoreState) -> None:
        for scene in get_blend_data().scenes:
            values = expected.get(scene.session_uid)
            if values and restore_values(scene, values, self.read_values(scene)):
                restore_values(scene, values, self.read_values(scene))  # assigning a mode converts other values


class BrushStore(StateStore):
    """Brushes and palettes. Blender links its bundled brushes as modes change, so those are never added or removed."""

    label = "brushes and palettes"

    def __init__(self) -> None:
        self.uids: dict[DatablockKey, int] = {}  # to find a datablock that has been renamed

    def list_datablocks(self) -> list[Rna]:
        return [datablock for attribute in TOOL_DATA_COLLECTIONS for datablock in getattr(bpy.data, attribute)]

    def capture(self) -> StoreState:
        state: StoreState = {}
        for datablock in self.list_datablocks():
            key = DatablockKey.from_datablock(datablock)
            self.uids[key] = datablock.session_uid
            state[key] = serialize_datablock(datablock)
        return state

    def restore(self, expected: StoreState) -> None:
        by_uid = {datablock.session_uid: datablock for datablock in self.list_datablocks()}
        restored = set()
        for key, values in expected.items():
            datablock = key.resolve() or by_uid.get(self.uids[key])
            if values is None or (key.library and not datablock):
                continue
            datablock = datablock or getattr(bpy.data, key.data_collection).new(key.name)
            if key.data_collection == "palettes":
                self.resize_palette(datablock, values["colors"] or 0)
            restore_values(datablock, values, serialize_datablock(datablock))
            restored.add(datablock)
        bpy.data.batch_remove(
            [datablock for datablock in by_uid.values() if datablock not in restored and not datablock.library]
        )

    def resize_palette(self, palette: Rna, color_count: int) -> None:
        if len(palette.colors) != color_count:
            palette.colors.clear()
            for _ in range(color_count):
                palette.colors.new()

    def verify(self, expected: StoreState) -> Json:
        linked_keys = {key for key in self.capture() if key.library}
        state: StoreState = {key: {} for key in linked_keys}
        for key, values in expected.items():
            if values and (not key.library or key in linked_keys):
                state[key] = values
        return super().verify(state)


class ImageBufferStore(StateStore):
    """Image buffers. Reading one takes 0.1 s or more at 4K, so this holds only the images that a script could reach."""

    label = "images"
    verifies_owners = False
    BUFFER_SETTINGS = ("file_format", "resolution")

    def __init__(self) -> None:
        self.uids: set[int] = set()  # of the watched images, to follow a rename
        # For each key that a watched image has had, the paths that are captured only on demand:
        # - "pixels", once the image has had unsaved pixels, since saving or packing clears `is_dirty`
        # - BUFFER_SETTINGS, once a script accesses one, since reading them loads the image
        self.optional_paths: dict[DatablockKey, set[str]] = defaultdict(set)

    def watch(self, image: Rna, setting: str = "") -> StoreState:
        """Return the current values of `image` that were not watched before.

        Call this before each operation that could change its buffer, or the property `setting`.
        """
        key = DatablockKey.from_datablock(image)
        paths = self.optional_paths[key]
        values: PropertyValues = {}
        if is_dirty_image(image):
            paths.add("pixels")
        if image.session_uid not in self.uids:
            self.uids.add(image.session_uid)
            values |= self.read_values(image)
        if setting in self.BUFFER_SETTINGS and setting not in paths:
            paths.update(self.BUFFER_SETTINGS)
            values |= self.read_settings(image)
        return {key: values} if values else {}

    def watch_newly_painted(self, initial_dirty_uids: Container[int]) -> StoreState:
        """Watch the images that were painted indirectly, as by a bake. Return their state before the painting."""
        state: StoreState = {}
        for image in get_dirty_images():
            key = DatablockKey.from_datablock(image)
            if image.session_uid not in initial_dirty_uids and image.session_uid not in self.uids:
                self.uids.add(image.session_uid)
                state[key] = {"pixels": None, "is_dirty": False}
            if image.session_uid in self.uids:
                self.optional_paths[key].add("pixels")
        return state

    def read_settings(self, image: Rna) -> PropertyValues:
        return {setting: to_json_value(getattr(image, setting)) for setting in self.BUFFER_SETTINGS}

    def read_values(self, image: Rna) -> PropertyValues:
        paths = self.optional_paths[DatablockKey.from_datablock(image)]
        has_unsaved_pixels = is_dirty_image(image) or "pixels" in paths
        values = {
            "pixels": ImageBufferSnapshot.from_image(image) if has_unsaved_pixels else None,
            "is_dirty": is_dirty_image(image),
            "source": (image.source, image.filepath_raw, get_packed_size(image)),
        }
        return values | self.read_settings(image) if paths.issuperset(self.BUFFER_SETTINGS) else values

    def capture(self) -> StoreState:
        state: StoreState = {}
        if self.uids:
            for image in get_blend_data().images:
                key = DatablockKey.from_datablock(image)
                if image.session_uid in self.uids or key in self.optional_paths:
                    state[key] = self.read_values(image)
        return state

    def restore(self, expected: StoreState) -> None:
        for key, values in expected.items():
            image = key.resolve()
            if not image or values is None:
                continue
            if values["pixels"]:
                self.optional_paths[key].add("pixels")
                values["pixels"].write_to_image(image, mark_dirty=values["is_dirty"])
            elif image.source != "VIEWER":
                self.optional_paths[key].discard("pixels")
                image.buffers_free()  # `reload` would replace a packed image by the file that it came from
            for setting in values.keys() & self.BUFFER_SETTINGS:
                setattr(image, setting, values[setting])

    def verify(self, expected: StoreState) -> Json:
        compared_paths = ("pixels", *self.BUFFER_SETTINGS)  # undo restores the source, and `is_dirty` cannot be cleared
        state: StoreState = {}
        for key, values in expected.items():
            state[key] = values and {path: values[path] for path in values.keys() & compared_paths}
        differences = super().verify(state)
        for key, values in expected.items():
            if values and values["pixels"] and (image := key.resolve()) and len(image.tiles) > 1:
                differences[self.format_owner(key)] = ["only its first tile can be restored"]
        return differences


class ImageFileStore(StateStore):
    """The files of images whose pixels exist nowhere else. A file cannot be restored, so a change is only reported."""

    label = "images"
    verifies_owners = False

    def capture(self) -> StoreState:
        state: StoreState = {}
        for image in get_blend_data().images:
            if image.source == "FILE" and not image.packed_file and not image.is_dirty:
                path = bpy.path.abspath(image.filepath, library=image.library)
                state[path] = {"its file was written over": get_file_stamp(path)}
        return state

    def restore(self, expected: StoreState) -> None:
        pass


class UnkeyedValueStore(StateStore):
    """Animated properties whose values differ from their F-curves. Undo evaluates the animation, which resets them."""

    label = "unkeyed values of"

    def capture(self) -> StoreState:
        return {channel: {"value": value} for channel, value, _ in iterate_animated_values(unkeyed_only=True)}

    def restore(self, expected: StoreState) -> None:
        update_view_layer()
        for channel, values in expected.items():
            if values:
                channel.write_value(values["value"])

    def verify(self, expected: StoreState) -> Json:
        changed = [
            channel for channel, values in expected.items() if values and channel.read_value() != values["value"]
        ]
        paths_by_owner = defaultdict(list)
        for channel in changed:
            paths_by_owner[self.format_owner(channel.owner)].append(channel.data_path)
        return {owner: summarize_names(deduplicate(paths), 5) for owner, paths in paths_by_owner.items()}


linked_data_store = LinkedDataStore()


# ---------------------------------------- Restore points and transactions ----------------------------------------
# A call that may change the scene has a restore point before it starts, and ends as one undo step or is rolled back.
# A restore uses Blender's undo, then restores the state outside undo, then reads the scene back. Where undo cannot be
# trusted, a copy of the scene is used instead.

MAX_COPY_STEPS = 8  # undo steps that are stored as copies of the scene
MAX_UNDO_PIXEL_BYTES = 2**29  # in the image buffers that all undo steps hold together
ROLLED_BACK_MESSAGE = "Rolled back: the scene is as it was before this call."


def can_trust_undo() -> bool:
    preferences = get_preferences().edit
    if not preferences.use_global_undo or preferences.undo_steps < 3:
        return False
    if not change_tracker.is_undo_step_current and read_undo_stack() is None:
        return False
    if bpy.app.binary_path:
        return True
    # The bpy module, which has no binary path, crashes when it undoes a scene that has a liquid.
    return not any(modifier.type == "FLUID" for obj in get_blend_data().objects for modifier in obj.modifiers)


def push_undo_step(label: str) -> str:
    """Add an undo step that holds the whole file, without leaving the current mode, and return that step."""
    flush_edit_mode()
    with override_window_context(), contextlib.ExitStack() as exit_stack:
        if get_object_mode() not in ("OBJECT", "POSE"):
            # In this mode, a step would store only the edited data. Blender selects the type of step by the context's
            # active object, so an empty scene forces a global step.
            data: Rna = exit_stack.enter_context(bpy.data.temp_data())
            empty_scene = data.scenes.new("Scratch")
            context: Rna = bpy.context
            exit_stack.enter_context(context.temp_override(scene=empty_scene, view_layer=empty_scene.view_layers[0]))
        bpy.ops.ed.undo_push(message=label)
    stack = read_undo_stack()
    return stack.active if stack else ""


def go_to_undo_step(step: str) -> bool:
    """Undo or redo until `step` is the active one. Return False if Blender has discarded it, or cannot undo now."""
    operators: Rna = bpy.ops.ed
    for _ in range(1000):
        stack = read_undo_stack()
        if not stack or step not in stack.steps:
            return False
        if stack.active == step:
            return True
        is_earlier = stack.steps.index(step) < stack.steps.index(stack.active)
        undo_operator = operators.undo if is_earlier else operators.redo
        with override_window_context():
            if not undo_operator.poll() or undo_operator() != {"FINISHED"}:
                return False
    return False


class RestorePoint:
    """One state of the scene: an undo step or a copy, the state outside undo, and a snapshot to verify against."""

    def __init__(self, snapshot: SceneSnapshot, stores: Iterable[StateStore]) -> None:
        self.snapshot = snapshot
        self.undo_step = ""  # on Blender's undo stack
        self.copy_path = ""  # a .blend copy of the scene, used where undo cannot be trusted
        self.blend_path = bpy.data.filepath
        self.states = {store: store.capture() for store in stores}  # in the order of restoring

    def add_store(self, store: StateStore) -> None:
        self.states[store] = store.capture()

    def extend_state(self, store: StateStore, additions: StoreState) -> None:
        """Add values that `store` has just begun to watch. A value that this point already has takes precedence."""
        state = self.states[store]
        for owner, values in additions.items():
            state[owner] = (values or {}) | (state.get(owner) or {})

    def use_baseline_undo_step(self) -> None:
        """Refer to the undo step that holds the change tracker's baseline, if there is one."""
        if change_tracker.is_undo_step_current:
            self.undo_step = change_tracker.baseline_undo_step

    def persist(self) -> None:
        """Make the current scene restorable. This adds no undo step if the active one already holds the scene."""
        if not can_trust_undo():
            self.write_copy()
            return
        if not change_tracker.is_undo_step_current:
            push_undo_step("Before the agent's edit")
            undo_history.discard_redo()
            change_tracker.update_baseline(is_undo_step_current=True, snapshot=self.snapshot)
        self.undo_step = change_tracker.baseline_undo_step

    def push_step(self, label: str) -> None:
        self.undo_step = push_undo_step(label)

    def write_copy(self) -> None:
        self.copy_path = os.path.join(create_temporary_directory(bpy.app.tempdir), "state.blend")
        with change_tracker.attribute_changes_to(ChangeSource.READ_ONLY_CALL):
            write_blend_copy(self.copy_path)

    def reduce_to_differences(self, other: RestorePoint) -> None:
        """Reduce both points' states to what differs between them, so that a restore keeps later changes by others."""
        for store in self.states:
            self.states[store], other.states[store] = diff_states(self.states[store], other.states[store])

    def list_image_buffers(self) -> list[ImageBufferSnapshot]:
        owner_values = [values for state in self.states.values() for values in state.values() if values]
        return [values["pixels"] for values in owner_values if values.get("pixels")]

    def discard(self) -> None:
        if self.copy_path:
            remove_path(os.path.dirname(self.copy_path))

    def is_reachable(self) -> bool:
        stack = read_undo_stack()
        return bool(self.copy_path or (stack and self.undo_step in stack.steps))

    def restore(self) -> Json | None:
        """Restore the scene. Return what still differs from this point, or None if Blender could not reach it."""
        expected = {store: merge_states(store.capture(), state) for store, state in self.states.items()}
        if self.copy_path:
            checkpoint_store.restore_checkpoint(self.copy_path)
        elif not go_to_undo_step(self.undo_step):
            return None
        with override_window_context():
            if not self.copy_path:
                self.rebase_relative_paths()
            update_view_layer()
            for store, state in expected.items():
                store.restore(state)
            change_tracker.register_handlers()
            update_view_layer()
            return self.verify(expected)

    def rebase_relative_paths(self) -> None:
        """An undo step from before a save elsewhere holds paths that are relative to the old directory."""
        directory = os.path.dirname(self.blend_path)
        if self.blend_path and directory != os.path.dirname(bpy.data.filepath):
            for datablock in get_file_backed_datablocks():
                if datablock.filepath.startswith("//") and not datablock.library:
                    path = bpy.path.abspath(datablock.filepath, start=directory)
                    set_file_path(datablock, make_blend_relative_path(path, os.path.dirname(bpy.data.filepath)))

    def verify(self, expected: dict[StateStore, StoreState]) -> Json:
        differences: Json = {}
        for store, state in expected.items():
            differences |= store.verify(state)
        change_tracker.invalidate_visibility()
        snapshot = change_tracker.take_snapshot()
        if snapshot.get_comparison_key() != self.snapshot.get_comparison_key():
            is_same_load = snapshot.names["scenes"].keys() & self.snapshot.names["scenes"].keys()
            changes = diff_snapshots(self.snapshot, snapshot).to_fields(ResponseTruncator()) if is_same_load else {}
            differences |= changes or {"other": "the mode, frame, selection, or some object's transform or visibility"}
        change_tracker.update_baseline(is_undo_step_current=not self.copy_path and not differences, snapshot=snapshot)
        return differences


class UndoStep(NamedTuple):
    """One committed call."""

    label: str
    client_id: str
    before: RestorePoint
    after: RestorePoint
    tagged_uids: set[int]
    confirmed_uids: set[int]


class UndoHistory:
    """The calls that can be undone and redone. They are discarded as soon as anybody else may have edited."""

    def __init__(self) -> None:
        self.undo_steps: list[UndoStep] = []
        self.redo_steps: list[UndoStep] = []
        self.external_change_count = 0
        self.invalidated_clients: set[str] = set()  # the clients whose steps were discarded for that reason

    def discard_if_stale(self) -> None:
        if self.external_change_count != change_tracker.external_change_count:
            self.external_change_count = change_tracker.external_change_count
            self.invalidated_clients |= {step.client_id for step in self.undo_steps + self.redo_steps}
            self.clear()

    def add(self, step: UndoStep) -> None:
        self.discard_if_stale()
        self.discard_redo()
        self.invalidated_clients.discard(step.client_id)
        self.undo_steps.append(step)
        max_count = MAX_COPY_STEPS if step.before.copy_path else max(get_preferences().edit.undo_steps, 1)
        self.discard_oldest(self.undo_steps, max_count)
        while (
            len(self.undo_steps) > 1
            and step.after.list_image_buffers()
            and self.count_pixel_bytes() > MAX_UNDO_PIXEL_BYTES
        ):
            self.discard_oldest(self.undo_steps, len(self.undo_steps) - 1)

    def get_steps(self, is_redo: bool) -> Sequence[UndoStep]:
        """Return the steps that can be redone, or else undone. The next one is the last."""
        return self.redo_steps if is_redo else self.undo_steps

    def move_last_step(self, is_redo: bool) -> None:
        """Record that the next step has been redone, or else undone."""
        if is_redo:
            self.undo_steps.append(self.redo_steps.pop())
        else:
            self.redo_steps.append(self.undo_steps.pop())

    def count_pixel_bytes(self) -> int:
        """Return the size of the image buffers in the undo steps. A shared chunk counts once."""
        points = [point for step in self.undo_steps for point in (step.before, step.after)]
        buffers = [buffer for point in points for buffer in point.list_image_buffers()]
        return sum({id(chunk): len(chunk) for buffer in buffers for chunk in buffer.chunks}.values())

    def clear(self) -> None:
        self.discard_oldest(self.undo_steps)
        self.discard_redo()

    def discard_redo(self) -> None:
        self.discard_oldest(self.redo_steps)

    def discard_oldest(self, steps: list[UndoStep], max_count: int = 0) -> None:
        while len(steps) > max_count:
            step = steps.pop(0)
            step.before.discard()
            step.after.discard()


undo_history = UndoHistory()


class ChangeSet(NamedTuple):
    """What a call is known to have changed. Sets hold session_uids."""

    after: RestorePoint
    tagged_uids: set[int]  # by the depsgraph, which also tags dependents
    confirmed_uids: set[int]
    edited_state: dict[StateStore, StoreState]  # the old values of the state outside undo that differs
    has_changes: bool  # any change at all


class Transaction:
    """One call that may change the scene. `begin` creates the restore point; `commit` or `roll_back` must follow."""

    def __init__(self, call: CallContext, label: str) -> None:
        self.call = call
        self.label = "Agent: " + label[:48].encode(errors="replace").decode().replace("\0", "")
        self.was_unsaved = False  # before the call, or since its last save
        self.opened_file = False
        self.reset()

    def reset(self) -> None:
        self.before: RestorePoint | None = None
        self.may_have_changed = False  # in a way that cannot be detected, so the call counts as a change
        self.assigned_properties: dict[int, set[str]] = defaultdict(set)  # names of assigned properties, by session_uid
        self.saved_snapshot: SceneSnapshot | None = None  # the scene as this call last saved it
        self.may_have_changed_since_save = False
        self.initial_dirty_uids: set[int] = set()
        self.timer_store = TimerStore()
        self.image_store = ImageBufferStore()

    def create_stores(self) -> list[StateStore]:
        """Return the stores that are cheap to capture. The others are added by `watch_store`."""
        return [
            HandlerStore(),
            DriverNamespaceStore(),
            self.timer_store,
            linked_data_store,
            SimulationStore(),
            ModeStore(),
            AutoPackStore(),
            self.image_store,
            ImageFileStore(),
            UnkeyedValueStore(),
        ]

    def begin(self, may_change_undetectably: bool = False) -> RestorePoint:
        """Return the restore point, which the first call creates."""
        if self.before is None:
            self.call.check_preconditions()
            self.before = self.create_restore_point(save_start_checkpoint=True)
        self.may_have_changed |= may_change_undetectably
        self.may_have_changed_since_save |= may_change_undetectably
        return self.before

    def begin_read_only(self) -> None:
        """Begin a transaction that will only be rolled back, and so needs no `start` checkpoint."""
        self.before = self.create_restore_point(save_start_checkpoint=False)

    def create_restore_point(self, save_start_checkpoint: bool) -> RestorePoint:
        self.was_unsaved = change_tracker.is_unsaved()  # read first, since a push sets Blender's flag
        with change_tracker.attribute_changes_to(ChangeSource.READ_ONLY_CALL):
            point = RestorePoint(change_tracker.detect_external_changes(force_snapshot=True), self.create_stores())
            self.initial_dirty_uids = {image.session_uid for image in get_dirty_images()}
            undo_history.discard_if_stale()
            try:
                if save_start_checkpoint:
                    checkpoint_store.ensure_start_checkpoint()
                point.persist()
            except (OSError, ToolError) as error:
                raise ToolError(f"Nothing was changed, since no restore point could be created: {error}") from None
            update_view_layer()
        change_tracker.clear_tags()
        return point

    def begin_from_baseline_if_changed(self) -> None:
        """If a script that was classified as read-only has changed the scene, begin from the last known state."""
        update_view_layer()
        if self.before is None and change_tracker.tagged_uids and change_tracker.baseline and not self.opened_file:
            self.before = RestorePoint(change_tracker.baseline, self.create_stores())
            self.before.use_baseline_undo_step()
            self.may_have_changed = True

    def watch_store(self, store_type: type[StateStore]) -> None:
        """Capture a store of `store_type`, once. Call this before anything can reach its state."""
        point = self.begin()
        if not any(type(store) is store_type for store in point.states):
            point.add_store(store_type())

    def watch_all(self) -> None:
        """Capture all state outside undo. Call this before running code that no hook observes."""
        self.watch_store(ToolSettingsStore)
        self.watch_store(BrushStore)
        self.watch_painted_images()

    def watch_timer(self, timer: Callable[..., Any]) -> None:
        self.begin().extend_state(self.timer_store, self.timer_store.watch(timer))

    def watch_image(self, image: Rna, setting: str = "") -> None:
        self.watch_newly_painted()
        self.begin().extend_state(self.image_store, self.image_store.watch(image, setting))

    def watch_newly_painted(self) -> None:
        self.begin().extend_state(self.image_store, self.image_store.watch_newly_painted(self.initial_dirty_uids))

    def watch_painted_images(self) -> None:
        self.watch_newly_painted()
        for image in get_dirty_images():
            self.watch_image(image)

    def record_assignment(self, datablock: Rna, name: str) -> None:
        self.assigned_properties[datablock.session_uid].add(name)

    def record_save(self, may_change_later: bool) -> None:
        update_view_layer()
        change_tracker.invalidate_visibility()
        self.saved_snapshot = change_tracker.take_snapshot()
        self.was_unsaved = False
        self.may_have_changed_since_save = may_change_later

    def record_open(self) -> None:
        """Restart the transaction in the file that the call has just opened."""
        change_tracker.register_handlers()
        update_view_layer()
        if self.before:
            self.before.discard()
        self.reset()
        self.opened_file = True
        undo_history.clear()
        change_tracker.clear_tags()
        change_tracker.update_baseline(is_undo_step_current=not bpy.app.background)

    def detect_changes(self) -> ChangeSet:
        """Compare the scene with the restore point."""
        before = self.begin()
        change_tracker.register_handlers()
        update_view_layer()
        self.watch_newly_painted()
        snapshot = change_tracker.take_snapshot()
        assigned_uids = {uid for uid, names in self.assigned_properties.items() if names != {"name"}}
        if get_blend_data().libraries:
            linked_data_store.invalidate(
                change_tracker.tagged_uids | assigned_uids | find_changed_uids(before.snapshot, snapshot)
            )
        after = RestorePoint(snapshot, before.states)
        edited_state = {store: diff_states(state, after.states[store])[0] for store, state in before.states.items()}
        confirmed_uids = snapshot.filter_existing_uids(assigned_uids | change_tracker.edited_geometry_uids)
        confirmed_uids |= find_edited_owners(edited_state, after)
        if action_uids := change_tracker.tagged_uids & snapshot.names.get("actions", {}).keys():
            confirmed_uids |= find_animated_objects(action_uids)
        has_changes = bool(assigned_uids) or any(edited_state.values()) or not snapshot.has_same_state(before.snapshot)
        return ChangeSet(after, set(change_tracker.tagged_uids), confirmed_uids, edited_state, has_changes)

    def find_linked_edits(self, change_set: ChangeSet) -> list[str]:
        """Return the names of the linked datablocks that were edited, which no save can keep."""
        remaining = change_set.after.states[linked_data_store]
        edited = change_set.edited_state[linked_data_store]
        return [key.name for key, values in edited.items() if values and key in remaining]

    def matches_last_save(self, snapshot: SceneSnapshot) -> bool:
        return bool(
            self.saved_snapshot
            and not self.may_have_changed_since_save
            and self.saved_snapshot.has_same_state(snapshot)
        )

    def has_changes_since_save(self) -> bool:
        """Return whether the call has made a detectable change since it began or last saved."""
        change_set = self.detect_changes()
        if self.saved_snapshot:
            return not self.saved_snapshot.has_same_state(change_set.after.snapshot)
        return change_set.has_changes or bool(change_set.tagged_uids)

    def commit(self, change_set: ChangeSet) -> Json:
        """Make the call one undo step, unless it is known to have changed nothing. Return the `changes` field."""
        before = self.begin()
        after = change_set.after
        if not change_set.has_changes and not self.may_have_changed:
            before.discard()
            change_tracker.update_baseline(change_tracker.is_undo_step_current, after.snapshot)
            return {}
        change_tracker.record_edits(change_set.tagged_uids | change_set.confirmed_uids)
        before.reduce_to_differences(after)
        if not before.copy_path:
            after.push_step(self.label)
        self.call.record_undo_step()
        client_id = self.call.client.client_id
        step = UndoStep(self.label, client_id, before, after, change_set.tagged_uids, change_set.confirmed_uids)
        undo_history.add(step)
        update_view_layer()
        change_tracker.update_baseline(is_undo_step_current=not before.copy_path, snapshot=after.snapshot)
        if not self.matches_last_save(after.snapshot):
            checkpoint_store.record_change()
        changes = diff_snapshots(before.snapshot, after.snapshot, change_set.tagged_uids, change_set.confirmed_uids)
        fields = changes.to_fields(self.call.truncator)
        if not fields and not change_set.has_changes:
            return {"undetected": "The script may have changed data, so it is an undo step."}
        return fields

    def roll_back(self) -> tuple[str, Outcome]:
        """Restore the scene, and return a sentence that states the verified result."""
        if self.opened_file:
            text = f"Not rolled back, because the script opened a file: {describe_open_file()} is open."
            if self.before:
                text += f" What remains in it: {to_compact_json(self.commit(self.detect_changes()))}"
            return text, Outcome.UNREPEATABLE
        before = self.before
        if before is None and self.saved_snapshot:
            return f"The script's save stays on disk, and {bpy.data.filepath} is open.", Outcome.UNREPEATABLE
        if before is None:
            return "The script had changed nothing, so the scene is as it was.", Outcome.FAILED
        linked_data_store.invalidate()
        change_set = self.detect_changes()
        if not (change_set.has_changes or self.may_have_changed or self.saved_snapshot):
            self.commit(change_set)
            return ROLLED_BACK_MESSAGE, Outcome.FAILED
        if not before.copy_path:
            push_undo_step("Agent: failed script")
            undo_history.discard_redo()
        before.reduce_to_differences(change_set.after)
        differences = before.restore()
        if differences is None:
            changes = to_compact_json(self.commit(change_set))
            return f"Not rolled back, because Blender cannot undo now. What remains: {changes}", Outcome.UNREPEATABLE
        before.discard()
        if differences or self.saved_snapshot or (before.copy_path and self.was_unsaved):
            checkpoint_store.record_change()
        if differences:
            return f"Rolled back only in part. What remains: {to_compact_json(differences)}", Outcome.UNREPEATABLE
        if self.saved_snapshot:
            text = f"Rolled back in Blender, but the script's save stays on disk, and {bpy.data.filepath} is open."
            return text, Outcome.UNREPEATABLE
        return ROLLED_BACK_MESSAGE, Outcome.FAILED


def find_edited_owners(edited_state: dict[StateStore, StoreState], after: RestorePoint) -> set[int]:
    """Return the session_uids of the scenes and images whose state outside undo has changed."""
    uids = set()
    for store, state in edited_state.items():
        owners = [owner for owner, values in state.items() if values and after.states[store].get(owner)]
        if isinstance(store, ToolSettingsStore):
            uids.update(owners)
        elif isinstance(store, ImageBufferStore):
            uids.update(key.resolve().session_uid for key in owners)
    return uids


def find_animated_objects(action_uids: Container[int]) -> set[int]:
    """Return the session_uids of the objects that use `action_uids`. For a new key, Blender tags only the action."""
    actions = {obj.session_uid: obj.animation_data.action for obj in get_blend_data().objects if obj.animation_data}
    return {uid for uid, action in actions.items() if action and action.session_uid in action_uids}


def describe_open_file() -> str:
    return describe_filepath(bpy.data.filepath)


MAX_SERIALIZED_DATABLOCKS = 2000  # that are compared around a frame handler. A larger file is always rolled back


@contextlib.contextmanager
def revert_frame_handler_edits(call: CallContext) -> Iterator[None]:
    """Revert what frame handlers do to the real scene while a read-only call evaluates other frames.

    Changed values are reassigned, which needs no undo. Any other edit, such as a replaced mesh, is rolled back.
    """
    call.raise_if_user_busy()
    transaction = Transaction(call, "")
    transaction.begin_read_only()
    transaction.watch_all()
    datablocks = list(itertools.islice(iterate_datablocks(), MAX_SERIALIZED_DATABLOCKS + 1))
    is_serialized = len(datablocks) <= MAX_SERIALIZED_DATABLOCKS
    initial_values = {}
    if is_serialized:
        initial_values = {DatablockKey.from_datablock(item): serialize_datablock(item) for item in datablocks}
    try:
        yield
    finally:
        is_reverted = is_serialized
        for key, values in initial_values.items():
            datablock = key.resolve()
            if not datablock:
                is_reverted = False
            elif restore_values(datablock, values, serialize_datablock(datablock)):
                is_reverted &= serialize_datablock(datablock) == values
        transaction.begin(may_change_undetectably=not is_reverted)
        sentence, outcome = transaction.roll_back()
        if outcome is not Outcome.FAILED:
            raise ToolError(f"A frame handler edited the scene during this call. {sentence}", outcome)


# ======================================== Scene queries ========================================
# Reading the scene without changing it: evaluated geometry as numpy arrays at any frame, and the tools blender_bounds
# and blender_state.

# ---------------------------------------- Evaluation in a scene copy ----------------------------------------
# Another frame, or a hidden object, is evaluated in a temporary copy of the scene that shares its objects with the
# original. Only the active depsgraph writes animated values back, so the original keeps its frame and its caches.


def create_geometry_nodes_object(scene: Rna, data: Rna) -> tuple[Object, Rna, Rna]:
    """Link a new object with a Geometry Nodes modifier to `scene`. Return it, its tree and the tree's result socket."""
    obj = get_blend_data().objects.new("Scratch", data)
    tree = get_blend_data().node_groups.new("Scratch", "GeometryNodeTree")
    for direction in ("INPUT", "OUTPUT"):
        tree.interface.new_socket("Geometry", in_out=direction, socket_type="NodeSocketGeometry")
    obj.modifiers.new("Scratch", "NODES").node_group = tree
    scene.collection.objects.link(obj)
    return obj, tree, tree.nodes.new("NodeGroupOutput").inputs[0]


def set_frame(scene: Rna, frame: float) -> None:
    whole_frame, subframe = divmod(frame, 1)
    scene.frame_set(int(whole_frame), subframe=subframe)


@contextlib.contextmanager
def suspend_frame_handlers() -> Iterator[None]:
    """Remove the frame handlers for the duration of the block.

    They edit the original objects, so they run only to evaluate another frame. See `revert_frame_handler_edits`.
    """
    with contextlib.ExitStack() as exit_stack:
        for event in FRAME_EVENTS:
            handlers = get_handler_lists()[event]
            exit_stack.callback(handlers.extend, list(handlers))
            handlers.clear()
        yield


@contextlib.contextmanager
def evaluate_scene_copy(frame: float | None, objects: Sequence[Object] | None = None) -> Iterator[Rna]:
    """Yield the depsgraph of a temporary copy of the scene at `frame`, or at the current frame if that is None.

    If `objects` is not None, the copy contains only those, and the hidden ones are visible in it.
    """
    original = get_scene()
    handler_scope = suspend_frame_handlers() if frame is None else contextlib.nullcontext()
    with preserve_unkeyed_edits(mute_fcurves=frame is None), temporary_data_scope() as exit_stack, handler_scope:
        scene = original.copy()
        view_layer = scene.view_layers[get_view_layer().name]
        if objects is not None:
            isolate_objects(objects, scene, view_layer, exit_stack)
        sync_view_layer(view_layer)
        current_frame = original.frame_current + original.frame_subframe
        set_frame(scene, current_frame if frame is None else frame)
        try:
            yield view_layer.depsgraph
        finally:
            if has_foreign_frame_handlers():
                set_frame(scene, current_frame)  # lets the handlers rebuild the state of the current frame


def sync_view_layer(view_layer: Rna) -> None:
    """Make `view_layer` match its scene's collections, which Blender does when the active object is read."""
    _ = view_layer.objects.active


def isolate_objects(objects: Sequence[Object], scene: Rna, view_layer: Rna, exit_stack: contextlib.ExitStack) -> None:
    """Make `objects` the only content of the temporary `scene`, and unhide them until `exit_stack` closes."""
    included = set(objects)
    included.update([child for obj in included if obj.instance_type in ("VERTS", "FACES") for child in obj.children])
    if any(obj.type == "META" for obj in included):  # the surface of a metaball depends on the others
        included.update(obj for obj in get_visible_objects() if obj.type == "META")
    root = scene.collection
    for members in (root.children, root.objects):
        for member in list(members):
            members.unlink(member)
    sync_view_layer(view_layer)  # discards the layer's hide flags of the unlinked objects
    for obj in included:
        root.objects.link(obj)
        patch_attributes(exit_stack, obj, hide_viewport=False)
        fcurves = [*get_fcurves(obj, include_nla_strips=True), *getattr(obj.animation_data, "drivers", ())]
        if any(fcurve.data_path == "hide_viewport" for fcurve in fcurves):
            # Animation may hide it again, and then Blender evaluates it only if another object depends on it.
            _, tree, _ = create_geometry_nodes_object(scene, get_blend_data().meshes.new("Scratch"))
            tree.nodes.new("GeometryNodeObjectInfo").inputs[0].default_value = obj


def list_depsgraph_objects(depsgraph: Rna) -> list[Object]:
    """Return the originals of the objects that are visible in `depsgraph`."""
    if depsgraph.scene == get_scene():
        return get_visible_objects()
    view_layer = depsgraph.view_layer_eval
    return [obj.original for obj in view_layer.objects if obj.is_evaluated and obj.visible_get(view_layer=view_layer)]


# ---------------------------------------- Evaluated geometry ----------------------------------------
# The evaluated points and triangles of objects, copied from Blender into numpy arrays. Shared data is read once, and
# each of its instances is a matrix.

CancelCheck = Callable[[], None]  # raises if the call has been cancelled
MAX_FRAME = 1_000_000  # approximately Blender's limit, in both directions
GEOMETRY_COMPONENTS = {"MESH": "mesh", "CURVES": "curves", "POINTCLOUD": "pointcloud", "GREASEPENCIL": "grease_pencil"}


def read_attribute_array(data: Rna, name: str, field: str, dtype: str, width: int = 1) -> Array:
    """Return `field` of each element of the attribute `name`, as (n, width), or as (n,) if `width` is 1."""
    if name not in data.attributes:  # data with no elements has no attributes
        return np.empty((0, width) if width > 1 else 0, dtype)
    return read_property_array(data.attributes[name].data, field, dtype, width)


class MeshDetail(enum.IntEnum):
    """How much of a mesh is read. Each level includes the previous ones."""

    POINTS = 0
    FACES = 1
    APPEARANCE = 2  # materials and UVs


class MeshData:
    """One evaluated mesh, point cloud or set of curves, in local space. The arrays that were not read are empty."""

    def __init__(self, points: Array | None = None, edges: Array | None = None) -> None:
        no_indices = np.empty(0, "i4")
        self.points: Array = np.empty((0, 3), "f4") if points is None else points
        self.radii: Array | None = None  # (points,)
        self.element_counts = 0, 0, 0  # of edges, faces and corners, at any MeshDetail
        self.edges: Array = no_indices.reshape(0, 2) if edges is None else edges
        self.triangles: Array = no_indices.reshape(0, 3)
        self.triangle_faces: Array = no_indices  # the face index of each triangle
        self.corner_vertices: Array = no_indices  # the point index of each face corner
        self.corner_edges: Array = no_indices
        self.materials: list[Rna] = []
        self.triangle_materials: Array = no_indices  # indices into `materials`
        self.uvs: Array | None = None  # (triangles, 3, 2)

    @staticmethod
    def from_bound_box(obj: Rna) -> MeshData:
        """Return the corners of `obj.bound_box`, which represent a volume."""
        return MeshData(np.array(obj.bound_box, "f4"))

    def read_mesh(self, mesh: Rna, detail: MeshDetail) -> MeshData:
        """Copy the arrays that `detail` selects from Blender's `mesh`, and return self."""
        self.points = read_attribute_array(mesh, "position", "vector", "f4", 3)
        self.element_counts = len(mesh.edges), len(mesh.polygons), len(mesh.loops)
        if detail is MeshDetail.POINTS:
            return self
        self.edges = read_attribute_array(mesh, ".edge_verts", "value", "i4", 2)
        self.corner_vertices = read_attribute_array(mesh, ".corner_vert", "value", "i4")
        self.corner_edges = read_attribute_array(mesh, ".corner_edge", "value", "i4")
        triangle_corners = read_property_array(mesh.loop_triangles, "loops", "i4", 3)
        self.triangles = self.corner_vertices[triangle_corners]
        self.triangle_faces = read_property_array(mesh.loop_triangle_polygons, "value", "i4")
        if detail is MeshDetail.APPEARANCE:
            self.materials = [material and material.original for material in mesh.materials]
            slots = read_attribute_array(mesh, "material_index", "value", "i4")
            self.triangle_materials = slots[self.triangle_faces] if len(slots) else np.zeros_like(self.triangle_faces)
            if mesh.uv_layers.active:
                self.uvs = read_attribute_array(mesh, mesh.uv_layers.active.name, "vector", "f4", 2)[triangle_corners]
        return self

    def read_point_cloud(self, point_cloud: Rna) -> None:
        self.points = read_attribute_array(point_cloud, "position", "vector", "f4", 3)
        self.read_radii(point_cloud, "radius")
        if self.radii is None:
            self.radii = np.full(len(self.points), 0.01, "f4")

    def read_radii(self, data: Rna, attribute_name: str) -> None:
        radii = read_attribute_array(data, attribute_name, "value", "f4")
        self.radii = abs(radii) if len(radii) else None


class InstancedMesh(NamedTuple):
    mesh: MeshData
    matrices: Array  # (instances, 4, 4) in float64


class EvaluatedGeometry(NamedTuple):
    """An object's world matrix, and its geometry in world space, including all that it instances."""

    matrix: Array
    meshes: list[InstancedMesh]

    def count_triangles(self) -> int:
        return sum(len(mesh.triangles) * len(matrices) for mesh, matrices in self.meshes)

    def add_mesh(self, mesh: MeshData, matrices: Array) -> None:
        self.meshes.append(InstancedMesh(mesh, matrices))

    def remove_empty_meshes(self) -> None:
        self.meshes[:] = [instanced for instanced in self.meshes if len(instanced.mesh.points)]


GeometryByObject = dict["Object", EvaluatedGeometry]


class GeometryReader:
    """Reads the geometry of objects from one depsgraph."""

    def __init__(self, depsgraph: Rna, detail: MeshDetail, check_cancelled: CancelCheck) -> None:
        self.depsgraph = depsgraph
        self.detail = detail
        self.check_cancelled = check_cancelled
        self.mesh_cache: dict[int, list[MeshData]] = {}  # by the address of the datablock
        # A geometry set owns its data. Freeing one would let Blender reuse an address that is in `mesh_cache`.
        self.retained_geometry_sets: list[Rna] = []
        self.pending_curves: list[tuple[MeshData, Rna]] = []  # read by `convert_curves_to_meshes`

    def read_datablock(self, data: Rna) -> list[MeshData]:
        """Return the MeshData of `data` as a list, which is empty if `data` is None or has no geometry."""
        if data is None:
            return []
        address = data.as_pointer()
        if address not in self.mesh_cache:
            mesh = MeshData()
            type_name = type(data).__name__
            if type_name == "Mesh":
                mesh.read_mesh(data, self.detail)
            elif type_name == "PointCloud":
                mesh.read_point_cloud(data)
            elif type_name == "Curves" or type_name.startswith("GreasePencil"):
                self.pending_curves.append((mesh, data))
            else:
                return []
            self.mesh_cache[address] = [mesh]
        return self.mesh_cache[address]

    def read_object_data(self, obj: Rna) -> list[MeshData]:
        """Return the geometry of the type `obj.type`. Blender lists geometry of any other type as an instance."""
        object_type = obj.type
        if object_type == "VOLUME":
            return [MeshData.from_bound_box(obj)] if any(obj.dimensions) else []
        is_edit_mesh = object_type == "MESH" and obj.data.is_editmode
        if object_type not in ("CURVE", "SURFACE", "FONT") and not is_edit_mesh:
            return self.read_datablock(obj.data)
        mesh = obj.to_mesh()  # the only access to a curve without faces, and to changes made in Edit Mode
        meshes = [MeshData().read_mesh(mesh, self.detail)] if mesh and (is_edit_mesh or not mesh.polygons) else []
        obj.to_mesh_clear()
        return meshes

    def read_components(self, source: Rna) -> list[InstancedMesh] | None:
        """Read the object or geometry set `source` in bulk, in its local space.

        Return None if it has instances that only `depsgraph.object_instances` lists.
        """
        if isinstance(source, bpy.types.Collection) or getattr(source, "is_instancer", False):
            return None
        meshes = []
        components = dict(GEOMETRY_COMPONENTS)
        identity = np.eye(4)[None]
        if isinstance(source, bpy.types.Object):
            obj: Rna = source.evaluated_get(self.depsgraph)
            meshes += self.read_object_data(obj)
            if obj.type not in (*components, "CURVE", "SURFACE", "FONT", "META"):
                return [InstancedMesh(mesh, identity) for mesh in meshes]
            source = obj.evaluated_geometry()
            type_already_read = "CURVES" if obj.type not in components and not obj.modifiers else obj.type
            components.pop(type_already_read, None)
            if source.volume:
                meshes.append(MeshData.from_bound_box(obj))
        self.retained_geometry_sets.append(source)
        for component in components.values():
            meshes += self.read_datablock(getattr(source, component))
        instances = self.read_instances(source)
        return None if instances is None else [InstancedMesh(mesh, identity) for mesh in meshes] + instances

    def read_instances(self, geometry_set: Rna) -> list[InstancedMesh] | None:
        """Return the instances in `geometry_set`, at any depth, or None as `read_components` does."""
        references = geometry_set.instance_references()
        if not references:
            return []
        point_cloud = geometry_set.instances_pointcloud()
        column_major = read_attribute_array(point_cloud, "instance_transform", "value", "f4", 16)
        matrices = column_major.reshape(-1, 4, 4).transpose(0, 2, 1)
        reference_indices = read_attribute_array(point_cloud, ".reference_index", "value", "i4")
        group_ends = np.bincount(reference_indices, minlength=len(references)).cumsum()
        groups = np.split(np.argsort(reference_indices, kind="stable"), group_ends[:-1])
        instances = []
        for reference, indices in zip(references, groups):
            components = self.read_components(reference) if reference is not None and len(indices) else []
            if components is None:
                return None
            outer = (matrices if len(references) == 1 else matrices[indices]).astype("f8")
            instances += [InstancedMesh(mesh, compose_matrices(outer, inner)) for mesh, inner in components]
        return instances

    def read_objects(self, objects: Iterable[Object]) -> GeometryByObject:
        geometries = {}
        instancers = set()
        for count, original in enumerate(objects, 1):
            if count % 1000 == 0:
                self.check_cancelled()
            obj: Rna = original.evaluated_get(self.depsgraph)
            matrix = np.array(obj.matrix_world.row[:], "f8")[None]
            is_plain_mesh = (
                obj.type == "MESH"
                and not obj.is_instancer
                and not any(modifier.type == "NODES" for modifier in obj.modifiers)
            )
            components = None if is_plain_mesh else self.read_components(obj)
            if components is None:
                meshes = [InstancedMesh(mesh, matrix) for mesh in self.read_object_data(obj)]
                if not is_plain_mesh:
                    instancers.add(original)
            else:
                meshes = [InstancedMesh(mesh, compose_matrices(matrix, inner)) for mesh, inner in components]
            for system in obj.particle_systems:
                if system.settings.type == "HAIR" and system.settings.render_type == "PATH" and system.particles:
                    hair_keys = [read_property_array(hair.hair_keys, "co", "f4", 3) for hair in system.particles]
                    meshes.append(InstancedMesh(MeshData(np.concatenate(hair_keys)), matrix))
            geometries[original] = EvaluatedGeometry(matrix[0], meshes)
        if instancers:
            self.add_depsgraph_instances(geometries, instancers)
        if self.pending_curves:
            self.convert_curves_to_meshes()
        for geometry in geometries.values():
            geometry.remove_empty_meshes()
        return geometries

    def add_depsgraph_instances(self, geometries: GeometryByObject, instancers: set[Object]) -> None:
        """Add the collection, vertex, face and particle instances of `instancers`, which Blender lists one by one."""
        meshes = {}
        instance_matrices = defaultdict(list)
        for instance in self.depsgraph.object_instances:
            if instance.is_instance and (owner := instance.parent.original) in instancers and instance.object.data:
                obj = instance.object
                key = obj.original, obj.data.as_pointer()
                if key not in meshes:
                    meshes[key] = self.read_object_data(obj)
                instance_matrices[owner, key].append(instance.matrix_world.copy())
        for (owner, key), matrices in instance_matrices.items():
            for mesh in meshes[key]:
                geometries[owner].add_mesh(mesh, np.array(matrices, "f8"))

    def convert_curves_to_meshes(self) -> None:
        """Read `pending_curves` through the Curve to Mesh node: hair and strokes deviate from their control points."""
        with temporary_data_scope(), suspend_frame_handlers():
            scene = get_blend_data().scenes.new("Scratch")
            converters = [(mesh, create_curve_to_mesh_object(scene, data)) for mesh, data in self.pending_curves]
            scene.frame_set(self.depsgraph.scene.frame_current)
            for mesh, obj in converters:
                converted: Rna = obj.evaluated_get(scene.view_layers[0].depsgraph).data
                mesh.read_mesh(converted, self.detail)
                mesh.read_radii(converted, "strand_radius")


def create_curve_to_mesh_object(scene: Rna, data: Rna) -> Object:
    """Return a new object in `scene` whose mesh follows the hair or strokes of `data`.

    If they have a radius, the mesh has it in the attribute `strand_radius`.
    """
    source = get_blend_data().objects.new("Scratch", data.copy())
    obj, tree, result_socket = create_geometry_nodes_object(scene, get_blend_data().meshes.new("Scratch"))
    node_types = ["RealizeInstances", "StoreNamedAttribute", "CurveToMesh"]
    if source.type != "CURVES":
        node_types.insert(0, "GreasePencilToCurves")
    info_node, *nodes = [tree.nodes.new("GeometryNode" + name) for name in ("ObjectInfo", *node_types)]
    info_node.inputs[0].default_value = source
    radius_node = tree.nodes.new("GeometryNodeInputNamedAttribute")
    radius_node.inputs["Name"].default_value = "radius"
    store_node = nodes[-2]
    store_node.inputs["Name"].default_value = "strand_radius"
    tree.links.new(radius_node.outputs[0], store_node.inputs["Value"])
    previous_output = info_node.outputs["Geometry"]
    for node in nodes:
        tree.links.new(previous_output, node.inputs[0])
        previous_output = node.outputs[0]
    tree.links.new(previous_output, result_socket)
    return obj


def compose_matrices(outer: Array, inner: Array) -> Array:
    """Return the product of each of `outer` (m, 4, 4) with each of `inner` (n, 4, 4), as (m * n, 4, 4)."""
    for matrices, factor in ((outer, inner), (inner, outer)):
        if len(factor) == 1 and (factor[0] == np.eye(4)).all():
            return matrices
    if len(outer) == 1:  # einsum computes one large product, where @ would loop over small ones
        return np.asarray(np.einsum("ij,njk->nik", outer[0], inner, optimize=True))
    return np.asarray((outer[:, None] @ inner[None]).reshape(-1, 4, 4))


def normalize_frame(frame: float | None) -> float | None:
    """Return `frame`, or None if it is the current frame. Raise ToolError if it is out of range."""
    if frame is not None:
        check_range("frame", frame, -MAX_FRAME, MAX_FRAME)
    return None if frame == get_scene().frame_current_final else frame


def read_evaluated_geometry(
    call: CallContext,
    objects: Sequence[Object] | None,
    frame: float | None = None,
    detail: MeshDetail = MeshDetail.POINTS,
) -> GeometryByObject:
    """Return the geometry at `frame` of `objects`, including hidden ones, or of all visible objects if it is None."""
    active_depsgraph = bpy.context.evaluated_depsgraph_get()
    frame = normalize_frame(frame)

    def read_objects(depsgraph: Rna, originals: Iterable[Object]) -> GeometryByObject:
        return GeometryReader(depsgraph, detail, call.raise_if_cancelled).read_objects(originals)

    if objects is None:
        with contextlib.nullcontext(active_depsgraph) if frame is None else evaluate_scene_copy(frame) as depsgraph:
            return read_objects(depsgraph, list_depsgraph_objects(depsgraph))
    # For a hidden object, Blender may return stale data without an error, and omits the instances.
    up_to_date = {obj for obj in objects if obj.visible_get()} if frame is None else set()
    geometries = read_objects(active_depsgraph, (obj for obj in objects if obj in up_to_date))
    unevaluated = [obj for obj in objects if obj not in up_to_date]
    if unevaluated:
        with evaluate_scene_copy(frame, unevaluated) as depsgraph:
            geometries.update(read_objects(depsgraph, unevaluated))
    return {obj: geometries[obj] for obj in objects}


def read_bone_endpoints(armatures: Sequence[Object], frame: float | None) -> dict[Object, Array]:
    """Return the world-space heads and tails (bones, 2, 3) of each of `armatures` at `frame`."""
    endpoints = {}
    with contextlib.ExitStack() as exit_stack:
        depsgraph = bpy.context.evaluated_depsgraph_get()
        if armatures and (normalize_frame(frame) is not None or not all(obj.visible_get() for obj in armatures)):
            depsgraph = exit_stack.enter_context(evaluate_scene_copy(normalize_frame(frame), armatures))
        for obj in armatures:
            evaluated: Rna = obj.evaluated_get(depsgraph)
            bones = evaluated.original.data.edit_bones if obj.mode == "EDIT" else evaluated.pose.bones
            points = np.stack([read_property_array(bones, end, "f4", 3) for end in ("head", "tail")], axis=1)
            matrices = np.array([evaluated.matrix_world], "f8")
            endpoints[obj] = transform_points(points.reshape(-1, 3), matrices).reshape(-1, 2, 3)
    return endpoints


def add_bone_edges(geometries: GeometryByObject, objects: Iterable[Object], frame: float | None) -> None:
    """Add one edge per bone to the geometry of each armature among `objects`."""
    for obj, endpoints in read_bone_endpoints([obj for obj in objects if obj.type == "ARMATURE"], frame).items():
        if len(endpoints):
            edges = np.arange(2 * len(endpoints)).reshape(-1, 2)
            geometries[obj].add_mesh(MeshData(endpoints.reshape(-1, 3), edges), np.eye(4)[None])


def is_helper_object(obj: Object) -> bool:
    """Return whether `obj` is displayed as a modeling aid, such as the operand of a Boolean modifier."""
    return obj.display_type in ("WIRE", "BOUNDS")


# ---------------------------------------- Array kernels ----------------------------------------


def transform_points(points: Array, matrices: Array) -> Array:
    """Return `points` (n, 3) transformed by each of `matrices` (k, 4, 4), as (k * n, 3) in float64."""
    return np.asarray((points @ matrices[:, :3, :3].transpose(0, 2, 1) + matrices[:, None, :3, 3]).reshape(-1, 3))


def take_rows(array: Array, indices: Array) -> Array:
    """Return `array[indices]` in column-major order, so that numpy's inner loops run over rows, not over x, y, z."""
    return array.T.take(indices.T, axis=-1).T


def cross(u: Array, v: Array) -> Array:
    """Return `np.cross(u, v)` with a fifth of its overhead. `u` and `v` (..., 3) must have the same `ndim`."""
    ux, uy, uz = u.T
    vx, vy, vz = v.T
    return np.array([uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx]).T


def dot(u: Array, v: Array) -> Array:
    """Return the dot products of `u` and `v` along their last axis."""
    return np.asarray(np.einsum("...i,...i", u, v))


def compute_norm(vectors: Array) -> Array:
    return np.sqrt(dot(vectors, vectors))


def normalize_vectors(vectors: Array) -> Array:
    """Return `vectors` (..., 3) with unit length. A zero vector stays zero."""
    return np.asarray(vectors / (compute_norm(vectors)[..., None] + 1e-30))


def reduce_minimum(*arrays: Array) -> Array:
    """Return the elementwise minimum of `arrays`."""
    return np.asarray(functools.reduce(np.minimum, arrays))


def reduce_maximum(*arrays: Array) -> Array:
    """Return the elementwise maximum of `arrays`."""
    return np.asarray(functools.reduce(np.maximum, arrays))


def compute_area_vectors(corners: Array) -> Array:
    """Return the unit normal times the area (n, 3) of each triangle in `corners` (n, 3, 3)."""
    return cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]) / 2


# ---------------------------------------- Physics simulation ----------------------------------------
# Unbaked physics is correct only if every frame from its start is evaluated, which would overwrite the scene's caches.
# A worker therefore opens a copy of the scene, simulates it, and runs the whole call.

is_simulation_worker = False


def needs_simulation(frames: Iterable[float | None]) -> bool:
    """Return whether a call that evaluates `frames` must go through `run_in_simulation_worker`."""
    if is_simulation_worker or all(normalize_frame(frame) is None for frame in frames):
        return False
    return has_simulation_zones() or bool(get_unbaked_point_caches())


def has_simulation_zones() -> bool:
    trees = [tree for tree in get_blend_data().node_groups if tree.users]
    return any(node.type == "SIMULATION_OUTPUT" for tree in trees for node in tree.nodes)


class SimulationOptions(NamedTuple):
    worker_scene: WorkerScene
    last_frame: int
    operation: str
    arguments: Json


def run_in_simulation_worker(call: CallContext, frames: Sequence[float]) -> ToolResult:
    """Run the operation of `call` in a worker that has simulated up to the last of `frames`."""
    with contextlib.closing(Worker()) as worker:
        worker_scene = write_worker_scene(worker, include_unkeyed_edits=False)
        last_frame = math.ceil(max(frames))
        options = SimulationOptions(worker_scene, last_frame, call.request.operation, call.request.arguments)
        response = worker.run(run_simulation_worker, options, call.raise_if_cancelled)
    if response.error:
        raise ToolError(f"{response.error} The scene is unchanged.")
    return response.result


@worker_entry_point
def run_simulation_worker(_: ParentChannel, values: Sequence[Any]) -> ToolResult:
    global is_simulation_worker
    is_simulation_worker = True
    options = SimulationOptions(*values)
    scene = open_worker_scene(options.worker_scene)
    context: Rna = bpy.context
    with context.temp_override(scene=scene):
        caches = get_unbaked_point_caches()
        first_frame = min([scene.frame_start, *(cache.frame_start for cache in caches)])
        for cache in caches:
            cache.frame_end = cache.frame_end  # the assignment clears a cache that edits have outdated
        for frame in range(first_frame, options.last_frame + 1):
            scene.frame_set(frame)
        for cache in caches:
            with context.temp_override(point_cache=cache):
                bpy.ops.ptcache.bake_from_cache()
        call = CallContext(RpcRequest(options.operation, options.arguments, "", None), ClientState(""), lambda: False)
        spec = OPERATIONS[options.operation]
        return call.truncator.finalize_result(spec.handler(call, **options.arguments), spec.truncation_hint)


# ---------------------------------------- Bounds ----------------------------------------
# A box is an axis-aligned bounding box: an array (2, 3) of its minimum and maximum corner, in float64. It is exact,
# since it is computed from the points.

POINT_CHUNK_SIZE = 16_384  # a chunk fits in the CPU cache, and is too small for BLAS to start threads


def create_empty_bounds(count: int) -> Array:
    """Return `count` boxes (count, 2, 3) from +inf to -inf, which is the identity of the union of boxes."""
    return np.asarray(np.full((count, 2, 3), np.inf) * [[1], [-1]])


def compute_point_bounds(points: Array) -> Array:
    """Return the box (2, d) of `points` (n, d), in their dtype. There must be at least one point."""
    columns = np.ascontiguousarray(points.T)  # numpy reduces long rows far faster than short ones
    return np.array([columns.min(1), columns.max(1)])


def merge_bounds(boxes: Array) -> Array | None:
    """Return the union (2, 3) of the finite ones among `boxes` (n, 2, 3), or None if there are none."""
    finite_boxes = boxes[np.isfinite(boxes).all((1, 2))]
    return compute_point_bounds(finite_boxes.reshape(-1, 3)) if len(finite_boxes) else None


def compute_transformed_bounds(points: Array, matrices: Array, radii: Array | None = None) -> Array:
    """Return the boxes (k, 2, 3) of `points` (k or 1, n, 3) transformed by `matrices` (k, 4, 4), ignoring NaN points.

    With `radii` (n,), each point is a sphere in local space.
    """
    linear = matrices[:, :3, :3]
    low, high = create_empty_bounds(len(linear)).transpose(1, 0, 2)
    for start in range(0, points.shape[1], POINT_CHUNK_SIZE):
        chunk = slice(start, start + POINT_CHUNK_SIZE)
        coordinates = linear @ points[:, chunk].astype("f8").transpose(0, 2, 1)
        padding = None if radii is None else compute_norm(linear)[..., None] * radii[chunk]
        low = np.fmin(low, np.fmin.reduce(coordinates if padding is None else coordinates - padding, axis=2))
        high = np.fmax(high, np.fmax.reduce(coordinates if padding is None else coordinates + padding, axis=2))
    return np.asarray(np.stack([low, high], axis=1) + matrices[:, None, :3, 3])


def compute_instance_bounds(mesh: MeshData, matrices: Array) -> Array:
    """Return the box (2, 3) of all instances of `mesh` under `matrices` (k, 4, 4), by branch and bound.

    The bounding box and the bounding sphere of `mesh` give an upper bound on the extent of each instance. For each
    side of the result, instances are measured in batches, highest bound first, until no bound exceeds the best extent.
    """
    points = mesh.points.astype("f8")
    radii = np.zeros(len(points)) if mesh.radii is None else mesh.radii
    center = compute_point_bounds(points).mean(0)
    points -= center
    half_size = (abs(points) + radii[:, None]).max(0)
    distances = compute_norm(points) + radii
    box = np.empty((2, 3))
    for axis in range(3):
        rows = np.ascontiguousarray(matrices[:, axis, :3].T)  # (3, k)
        centers = center @ rows + matrices[:, axis, 3]
        scales = np.sqrt(np.einsum("in,in->n", rows, rows))
        max_offsets = np.minimum(half_size @ abs(rows), distances.max() * scales)
        for side, sign in enumerate((-1, 1)):
            upper_bounds = sign * centers + max_offsets
            best_extent = -np.inf
            is_candidate = np.ones(len(points), bool)  # the points that could still exceed `best_extent`
            remaining = np.flatnonzero(~np.isnan(upper_bounds))
            batch = remaining[[upper_bounds[remaining].argmax()]] if len(remaining) else remaining
            while len(batch):
                coordinates = points[is_candidate] @ rows[:, batch] + centers[batch]
                extents = sign * coordinates + radii[is_candidate, None] * scales[batch]
                best_extent = max(best_extent, extents.max(initial=-np.inf))
                upper_bounds[batch] = -np.inf
                remaining = remaining[upper_bounds[remaining] > best_extent + 1e-9]
                if len(remaining) > 1000:
                    point_limits = (sign * centers[remaining]).max() + distances * scales[remaining].max()
                    is_candidate &= point_limits > best_extent
                batch_size = max(len(remaining) // 16, 256) if len(points) < 4096 else 16
                batch_size = min(batch_size, 1 + 4_000_000 // max(int(is_candidate.sum()), 1))
                batch = remaining
                if len(remaining) > batch_size:
                    batch = remaining[np.argpartition(-upper_bounds[remaining], batch_size)[:batch_size]]
            box[side, axis] = sign * best_extent
    return box


def compute_geometry_bounds(geometries: Sequence[EvaluatedGeometry]) -> Array:
    """Return the box (n, 2, 3) of each of `geometries`. One without points has an empty box."""
    owner_indices = []
    box_batches = [create_empty_bounds(0)]
    small_meshes = defaultdict(list)  # batched by point count, since numpy's overhead per call exceeds their work
    for index, geometry in enumerate(geometries):
        for mesh, matrices in geometry.meshes:
            if len(matrices) > 1:
                owner_indices.append(index)
                box_batches.append(compute_instance_bounds(mesh, matrices)[None])
            elif mesh.radii is not None or len(mesh.points) > 1000:
                owner_indices.append(index)
                box_batches.append(compute_transformed_bounds(mesh.points[None], matrices, mesh.radii))
            else:
                small_meshes[len(mesh.points)].append((index, mesh.points, matrices))
    for group in small_meshes.values():
        for start in range(0, len(group), 500):
            batch_indices, batch_points, batch_matrices = zip(*group[start : start + 500])
            owner_indices += batch_indices
            box_batches.append(compute_transformed_bounds(np.array(batch_points), np.concatenate(batch_matrices)))
    mesh_boxes = np.concatenate(box_batches)
    boxes = create_empty_bounds(len(geometries))
    np.fmin.at(boxes[:, 0], owner_indices, mesh_boxes[:, 0])
    np.fmax.at(boxes[:, 1], owner_indices, mesh_boxes[:, 1])
    return boxes


def serialize_bounds(boxes: Array) -> Json:
    """Return the response fields for the union of `boxes` (n, 2, 3)."""
    box = merge_bounds(boxes)
    if box is None:
        return {"no_geometry": True}
    low, high = box
    return dict(zip(("min", "max", "size", "center"), round_values([low, high, high - low, (low + high) / 2])))


@tool(3, "Measure bounds")
def blender_bounds(
    call: CallContext,
    *,
    objects: ObjectPatterns = (),
    collections: CollectionPatterns = (),
    children: Annotated[bool, "Each object's box includes its descendants"] = False,
    frame: OptionalFrame = None,
) -> ToolResult:
    """Use this for every position and size: dimensions ignores rotation, and bound_box is inexact. Exact world-space
    min, max, size and center, with modifiers, poses, instances and physics. Named objects are measured even when
    hidden. With no names: all visible objects. Changes nothing."""
    named_objects = resolve_datablocks(objects, "objects")
    if frame is not None and needs_simulation([frame]):
        return run_in_simulation_worker(call, [frame])
    children_map = build_children_map()

    def expand_children(roots: Iterable[Object]) -> list[Object]:
        return [member for obj in roots for member in collect_subtree(obj, children_map)] if children else list(roots)

    collection_members = {
        collection.name_full: expand_children(collection.all_objects)
        for collection in resolve_datablocks(collections, "collections")
    }
    has_names = bool(objects or collections)
    requested = deduplicate(itertools.chain(expand_children(named_objects), *collection_members.values()))
    geometries = read_evaluated_geometry(call, requested if has_names else None, frame)
    add_bone_edges(geometries, named_objects, frame)
    boxes = compute_geometry_bounds(list(geometries.values()))
    box_indices = {obj: index for index, obj in enumerate(geometries)}

    def serialize_group_bounds(members: Iterable[Object]) -> Json:
        return serialize_bounds(boxes[[box_indices[obj] for obj in members if obj in box_indices]])

    by_object = {}
    for obj in call.truncator.take_first(named_objects if has_names else list(geometries), 200, "objects"):
        entry = by_object[obj.name_full] = serialize_group_bounds(expand_children([obj]))
        if obj in children_map:
            entry["children"] = len(children_map[obj])
        if "min" not in entry:
            entry["location"] = round_values(geometries[obj].matrix[:3, 3])
            if geometries[obj].meshes:
                entry["warning"] = "Its transform or points are NaN or infinite."
    by_collection = {name: serialize_group_bounds(members) for name, members in collection_members.items()}
    return ToolResult(
        omit_empty(objects=by_object, collections=by_collection, total=serialize_bounds(boxes), unit=get_length_unit())
    )


# ---------------------------------------- Scene description ----------------------------------------
# blender_state. Every list is paginated by the same `limit` and `offset`, so a client can fetch what was truncated.

NODE_TREE_TYPES = ("ShaderNodeTree", "GeometryNodeTree", "CompositorNodeTree", "TextureNodeTree")
MAX_PAGE_SIZE = 2000
MIN_NESTED_PAGE_SIZE = 40


class Paginator:
    """Selects the page of each list that `limit` and `offset` request. `truncator` counts and reports the rest."""

    def __init__(self, truncator: ResponseTruncator, limit: int, offset: int) -> None:
        self.truncator = truncator
        self.limit = min(limit, MAX_PAGE_SIZE)
        self.offset = offset

    def paginate(self, items: Sequence[ItemT], path: str) -> list[ItemT]:
        return self.take_page(items, self.offset, self.limit, path)

    def paginate_nested(self, items: Sequence[ItemT], path: str) -> list[ItemT]:
        """Paginate a list within an object. `offset` is ignored if the list fits in a page or ends before it."""
        page_size = max(self.limit, MIN_NESTED_PAGE_SIZE)
        start = self.offset if len(items) > max(page_size, self.offset) else 0
        return self.take_page(items, start, page_size, path)

    def take_page(self, items: Sequence[ItemT], start: int, page_size: int, path: str) -> list[ItemT]:
        page = list(items[start : start + page_size])
        if page:
            self.truncator.record_truncation(path, len(page), len(items))
        return page


@contextlib.contextmanager
def create_temporary_node(node_type: str, tree_type: str = "") -> Iterator[Rna]:
    """Yield a new node outside the open file, or None if no tree accepts it. Only an instance lists its sockets."""
    data: Rna
    with bpy.data.temp_data() as data:
        node = None
        candidate_types = [tree_type] if tree_type else NODE_TREE_TYPES
        for candidate_type in candidate_types:
            with contextlib.suppress(RuntimeError):  # this type of tree does not accept the node
                node = data.node_groups.new("Scratch", candidate_type).nodes.new(node_type)
                break
        yield node


def format_socket_name(node_socket: Rna) -> str:
    """Return the name of `node_socket`, with its index if another enabled socket of the node has the same name."""
    siblings = list(node_socket.node.outputs if node_socket.is_output else node_socket.node.inputs)
    is_ambiguous = sum(other.name == node_socket.name and other.enabled for other in siblings) > 1
    return f"{node_socket.name}[{siblings.index(node_socket)}]" if is_ambiguous else str(node_socket.name)


def describe_node(node: Rna, tree: Rna) -> Json:
    """Return the type of `node`, and the settings and unlinked inputs that differ from those of a new node."""
    defaults = {}
    with create_temporary_node(node.bl_idname, tree.bl_idname) as default_node:
        if default_node:
            for node_socket in default_node.inputs:
                defaults[node_socket.identifier] = summarize_value(getattr(node_socket, "default_value", None))
        settings = read_rna_settings(node, reference=default_node)
    inputs = {}
    for node_socket in node.inputs:
        if node_socket.enabled and not node_socket.is_linked and hasattr(node_socket, "default_value"):
            value = summarize_value(node_socket.default_value)
            if value != defaults.get(node_socket.identifier):
                inputs[format_socket_name(node_socket)] = value
    fields = omit_empty(type=node.bl_idname, inputs=inputs)
    if node.type in ("RGB", "VALUE"):
        fields["value"] = summarize_value(node.outputs[0].default_value)
    if hasattr(node, "color_ramp"):
        stops = node.color_ramp.elements
        fields["ramp"] = [[round_float32(stop.position), to_json_value(stop.color)] for stop in stops]
    if hasattr(node, "mapping"):
        fields["curves"] = [[to_json_value(point.location) for point in curve.points] for curve in node.mapping.curves]
    return fields | settings


def format_link(link: Rna) -> str:
    source = f"{link.from_node.name}.{format_socket_name(link.from_socket)}"
    return f"{source} -> {link.to_node.name}.{format_socket_name(link.to_socket)}"


def describe_node_tree(tree: Rna, paginator: Paginator) -> Json:
    nodes = {node.name: describe_node(node, tree) for node in paginator.paginate_nested(tree.nodes.values(), "nodes")}
    return omit_empty(nodes=nodes, links=[format_link(link) for link in tree.links if link.to_node.name in nodes])


def format_driver(driver: Rna) -> str:
    variables = []
    for variable in driver.variables:
        targets = []
        for target in variable.targets:
            channel = target.transform_type if variable.type == "TRANSFORMS" else target.data_path
            targets.append(" ".join(filter(None, (summarize_value(target.id), target.bone_target, channel))))
        variables.append(f"{variable.name}: {' to '.join(targets)}")
    formula = driver.expression if driver.type == "SCRIPTED" else driver.type
    return f"{formula} ({'; '.join(variables)})" if variables else str(formula)


def describe_animation(obj: Rna, paginator: Paginator) -> Json:
    """Return the action, keyframes and drivers of `obj`, its data and its shape keys."""
    fcurves = []
    drivers = []
    owners = {"": obj, "data.": obj.data, "data.shape_keys.": getattr(obj.data, "shape_keys", None)}
    for prefix, owner in owners.items():
        fcurves += [(f"{prefix}{fcurve.data_path}[{fcurve.array_index}]", fcurve) for fcurve in get_fcurves(owner)]
        for fcurve in getattr(getattr(owner, "animation_data", None), "drivers", ()):
            drivers.append(f"{prefix}{fcurve.data_path}[{fcurve.array_index}] = {format_driver(fcurve.driver)}")
    keyframes = {}
    for path, fcurve in paginator.paginate_nested(fcurves, "keyframes"):
        keyframes[path] = [to_json_value(key.co) for key in paginator.paginate_nested(fcurve.keyframe_points, path)]
    action = obj.animation_data and obj.animation_data.action
    return omit_empty(
        action=summarize_value(action), keyframes=keyframes, drivers=paginator.paginate_nested(drivers, "drivers")
    )


def describe_modifier(modifier: Rna) -> Json:
    fields = {"name": modifier.name, "type": modifier.type, **read_rna_settings(modifier)}
    fields |= {flag: False for flag in ("show_viewport", "show_render") if not getattr(modifier, flag)}
    if not getattr(modifier, "node_group", None):
        return fields
    inputs = {}
    for item in modifier.node_group.interface.items_tree:
        if getattr(item, "in_out", "") == "INPUT":
            if hasattr(modifier, "properties"):  # Blender 5.2 moved the inputs out of the custom properties
                value = getattr(getattr(modifier.properties.inputs, item.identifier, None), "value", None)
            else:
                value = modifier.get(item.identifier)
            inputs[f"{item.name} ({item.identifier})"] = summarize_value(value)
    return fields | omit_empty(inputs=omit_empty(**inputs))


def describe_bones(obj: Rna, paginator: Paginator) -> Json:
    if obj.type != "ARMATURE":
        return {}
    bones = obj.data.edit_bones if obj.mode == "EDIT" else obj.pose.bones
    endpoints = round_values(read_bone_endpoints([obj], None)[obj])
    descriptions = {}
    for bone, (head, tail) in paginator.paginate_nested(list(zip(bones, endpoints)), f"{obj.name}.bones"):
        constraints = [
            f"{constraint.type} {summarize_value(getattr(constraint, 'target', ''))}"
            for constraint in getattr(bone, "constraints", ())
        ]
        parent = summarize_value(bone.parent)
        descriptions[bone.name] = omit_empty(parent=parent, head=head, tail=tail, constraints=constraints)
    return descriptions


def count_evaluated_elements(geometry: EvaluatedGeometry) -> Json:
    totals: Counter[str] = Counter()
    for mesh, matrices in geometry.meshes:
        edges, faces, corners = mesh.element_counts
        counts = dict(vertices=len(mesh.points), edges=edges, faces=faces, triangles=corners - 2 * faces)
        totals += Counter({element: count * len(matrices) for element, count in counts.items()})
        if len(matrices) > 1:
            totals["instances"] += len(matrices)
    return dict(totals)


def get_rotation_property_name(obj: Rna) -> str:
    """Return the name of the rotation property that `obj.rotation_mode` selects."""
    names = {"QUATERNION": "rotation_quaternion", "AXIS_ANGLE": "rotation_axis_angle"}
    return names.get(obj.rotation_mode, "rotation_euler")


def describe_object(obj: Rna, geometry: EvaluatedGeometry, children: Sequence[Object], paginator: Paginator) -> Json:
    def list_names(items: Rna, field: str) -> list[str]:
        return paginator.paginate_nested([item.name for item in items or ()], f"{obj.name}.{field}")

    transform_names = ("location", get_rotation_property_name(obj), "scale")
    shape_keys = getattr(obj.data, "shape_keys", None)
    return omit_empty(
        type=obj.type,
        **{name: to_json_value(getattr(obj, name)) for name in transform_names},
        world_location=round_values(geometry.matrix[:3, 3]),
        parent=summarize_value(obj.parent),
        children=list_names(children, "children"),
        collections=list_names(obj.users_collection, "collections"),
        visible=obj.visible_get(),
        **{flag: True for flag in ("hide_viewport", "hide_render") if getattr(obj, flag)},
        hidden=obj.hide_get() or None,
        library=summarize_value(obj.library),
        data=summarize_value(obj.data),
        settings=read_rna_settings(obj.data) if obj.type in ("LIGHT", "CAMERA", "FONT", "CURVE") else None,
        instance_collection=summarize_value(obj.instance_collection),
        modifiers=[describe_modifier(modifier) for modifier in obj.modifiers],
        constraints=[{"name": item.name, "type": item.type, **read_rna_settings(item)} for item in obj.constraints],
        materials=[summarize_value(slot.material) for slot in obj.material_slots],
        animation=describe_animation(obj, paginator),
        shape_keys={key.name: round_float32(key.value) for key in shape_keys.key_blocks} if shape_keys else None,
        vertex_groups=list_names(obj.vertex_groups, "vertex_groups"),
        uv_maps=list_names(getattr(obj.data, "uv_layers", None), "uv_maps"),
        bones=describe_bones(obj, paginator),
        rigid_body=obj.rigid_body and obj.rigid_body.type,
        properties=read_custom_properties(obj),
        evaluated=count_evaluated_elements(geometry),
    )


def classify_backup_file(path: str) -> str:
    """Return a noun phrase for `path` if Blender or this server overwrites or deletes it automatically, or else ""."""
    if not path:
        return ""
    for candidate in (path, os.path.realpath(path)):
        directory, filename = os.path.split(candidate)
        if re.search(r"\.blend(\d+|@)$", filename.lower()):
            return "a backup"
        if re.search(r"^quit\.blend$|(^|_)\d*_?autosave\.blend$", filename.lower()):
            return "an autosave"
        if is_same_file(directory, RECOVERY_DIRECTORY) or is_same_file(directory, CHECKPOINT_DIRECTORY):
            return "a recovery copy"
    return ""


def iterate_file_warnings() -> Iterator[str]:
    backup_type = classify_backup_file(bpy.data.filepath)
    if backup_type:
        yield f"The open file is {backup_type}, which gets overwritten. Call blender_save with a new `path`."
    missing_paths = defaultdict(list)
    for datablock in get_file_backed_datablocks():
        is_packed = getattr(datablock, "packed_file", None)
        is_generated = getattr(datablock, "source", "") in ("GENERATED", "VIEWER")
        if is_packed or is_generated or not datablock.users:
            continue
        path = bpy.path.abspath(datablock.filepath, library=datablock.library)
        if not glob.glob(re.sub("<UDIM>|<UVTILE>", "*", glob.escape(path))):
            category = "linked libraries" if isinstance(datablock, bpy.types.Library) else "external files"
            missing_paths[category].append(datablock.filepath)
    for category, paths in missing_paths.items():
        yield f"Missing {category} ({len(paths)}): {summarize_names(paths, 5)}"
    if not get_scene().camera and not list_strips(get_scene()):
        yield "The scene has no camera, so it cannot be rendered."


def list_strips(scene: Rna) -> list[Rna]:
    return list(scene.sequence_editor.strips_all) if scene.sequence_editor else []


def describe_strip(strip: Rna) -> Json:
    if bpy.app.version >= (5, 1):
        frames = [strip.left_handle, strip.right_handle - 1]
    else:
        frames = [strip.frame_final_start, strip.frame_final_end - 1]
    return {"name": strip.name, "type": strip.type, "channel": strip.channel, "frames": frames}


def describe_collections(layer_collection: Rna, parent_name: str | None = None) -> Iterator[Json]:
    """Yield a description of each descendant of `layer_collection`, depth first."""
    for child in layer_collection.children:
        collection = child.collection
        flags = {
            "hidden": child.hide_viewport,
            "hide_viewport": collection.hide_viewport,
            "hide_render": collection.hide_render,
        }
        fields = omit_empty(name=child.name, parent=parent_name, objects=len(collection.objects))
        yield fields | {"excluded": child.exclude} | {flag: True for flag, is_set in flags.items() if is_set}
        yield from describe_collections(child, child.name)


def describe_edit_selection() -> Json:
    """Return the element counts, world-space bounds and area-weighted normal of the Edit Mode selection."""
    counts: Counter[str] = Counter()
    points = []
    area_vector = np.zeros(3)
    for obj in get_view_layer().objects:
        if obj.mode == "EDIT" and obj.type == "MESH":
            mesh = obj.data
            counts.update(vertices=mesh.total_vert_sel, edges=mesh.total_edge_sel, faces=mesh.total_face_sel)
            edit_mesh: Rna = bmesh.from_edit_mesh(mesh)
            matrix = np.array(obj.matrix_world, "f8")
            selected_points = [vertex.co for vertex in edit_mesh.verts if vertex.select]
            points.append(transform_points(np.array(selected_points).reshape(-1, 3), matrix[None]))
            face_vectors = [face.normal * face.calc_area() for face in edit_mesh.faces if face.select]
            area_vector += np.array(face_vectors).reshape(-1, 3).sum(0) @ np.linalg.pinv(matrix[:3, :3])
    fields: Json = dict(counts)
    if counts["vertices"]:
        fields |= serialize_bounds(compute_point_bounds(np.concatenate(points))[None])
        if compute_norm(area_vector) > 1e-9:
            fields["normal"] = round_values(normalize_vectors(area_vector))
    return fields


def describe_scene(paginator: Paginator) -> Json:
    scene = get_scene()
    view_layer = get_view_layer()
    units = scene.unit_settings
    names = scene.objects.keys()
    page_names = paginator.paginate(names, "object_names")
    page_objects = scene.objects[paginator.offset : paginator.offset + len(page_names)]
    other_scenes = [other for other in get_blend_data().scenes if other != scene]
    return omit_empty(
        version=bpy.app.version_string,
        pid=os.getpid(),
        headless=bpy.app.background or None,
        scene=scene.name,
        scenes={other.name: len(other.objects) for other in paginator.paginate(other_scenes, "scenes")},
        mode=bpy.context.mode,
        frame=scene.frame_current,
        frame_range=[scene.frame_start, scene.frame_end],
        units={"system": units.system, "length": units.length_unit, "scale": round_float32(units.scale_length)},
        object_count=len(names),
        object_names=page_names,
        parents={obj.name: obj.parent.name for obj in page_objects if obj.parent},
        engine=scene.render.engine,
        resolution=[scene.render.resolution_x, scene.render.resolution_y],
        camera=summarize_value(scene.camera),
        collections=paginator.paginate(list(describe_collections(view_layer.layer_collection)), "collections"),
        strips=[describe_strip(strip) for strip in paginator.paginate(list_strips(scene), "strips")],
        selected=paginator.paginate(view_layer.objects.selected.keys(), "selected"),
        active=summarize_value(view_layer.objects.active),
        selection=describe_edit_selection() if bpy.context.mode == "EDIT_MESH" else None,
    )


def describe_objects(call: CallContext, objects: Sequence[Rna], paginator: Paginator) -> Json:
    """Return the descriptions of `objects`, and of the materials and node groups that they use."""
    geometries = read_evaluated_geometry(call, objects)
    children_map = build_children_map()
    materials = deduplicate(slot.material for obj in objects for slot in obj.material_slots if slot.material)
    material_trees = {material: material.node_tree for material in materials if material.node_tree}
    modifiers = [modifier for obj in objects for modifier in obj.modifiers]
    modifier_groups = deduplicate(
        modifier.node_group for modifier in modifiers if getattr(modifier, "node_group", None)
    )
    trees = [*modifier_groups, *material_trees.values()]
    nested_groups = [node.node_tree for tree in trees for node in tree.nodes if node.type == "GROUP"]
    node_groups = deduplicate(filter(None, modifier_groups + nested_groups))
    return omit_empty(
        objects={
            obj.name_full: describe_object(obj, geometries[obj], children_map.get(obj, []), paginator)
            for obj in objects
        },
        materials={material.name: describe_node_tree(tree, paginator) for material, tree in material_trees.items()},
        node_groups={group.name: describe_node_tree(group, paginator) for group in node_groups},
    )


@tool(
    2,
    "Read the scene",
    truncation_hint="Pass offset or a higher limit. For a list within an object, name only that object.",
)
def blender_state(
    call: CallContext,
    *,
    objects: ObjectPatterns = (),
    collections: CollectionPatterns = (),
    limit: Annotated[int, "Entries in each list"] = 20,
    offset: int = 0,
) -> ToolResult:
    """Call this first, and check that `file` is the one you mean to edit. Returns the open file, unsaved flag, mode,
    units, collections, object names, selection (in Edit Mode, of vertices and faces) and warnings. For named objects:
    transform, modifiers, node graphs, keyframes, bones and evaluated counts. For sizes use blender_bounds."""
    if limit < 1:
        raise ToolError(f"Nothing ran: `limit` must be at least 1, got {limit}.")
    if offset < 0:
        raise ToolError(f"Nothing ran: `offset` must be at least 0, got {offset}.")
    call.accept_open_file()
    paginator = Paginator(call.truncator, limit, offset)
    fields: Json = {"file": bpy.data.filepath or None, "unsaved": change_tracker.is_unsaved()}
    fields |= omit_empty(unit=get_length_unit())
    if not objects and not collections:
        return ToolResult(fields | describe_scene(paginator), warnings=list(iterate_file_warnings()))
    named_objects = resolve_objects(objects, collections)
    if len(named_objects) > 1:  # `offset` then selects objects, not entries of their lists
        named_objects = paginator.paginate(named_objects, "objects")
        paginator = Paginator(call.truncator, limit, 0)
    return ToolResult(fields | describe_objects(call, named_objects, paginator))


# ======================================== Persistence ========================================
# The tools that keep work or return to an earlier state: blender_save, blender_undo and blender_history.

# ---------------------------------------- Saving ----------------------------------------
# A save never targets a file that is overwritten automatically, and replaces another file only with `overwrite`.

BUILTIN_DATABLOCK_NAMES = ("Render Result", "Viewer Node", "Dots Stroke")  # unused datablocks that Blender creates


def reject_backup_path(path: str) -> None:
    backup_type = classify_backup_file(path)
    if backup_type:
        raise ToolError(
            f"Not saved: {path} is {backup_type}, which is overwritten or deleted automatically. "
            "Call blender_save with `path` set to an ordinary .blend file."
        )


def resolve_save_path(path: str, is_copy: bool) -> str:
    """Return the absolute path to write for the `path` argument of blender_save, which may be empty."""
    if not path and (is_copy or not bpy.data.filepath):
        reason = "`copy` requires a file name" if is_copy else "the scene is untitled"
        raise ToolError(f"Not saved: {reason}. Pass `path`, such as ~/Blender/scene.blend.")
    target = resolve_path(path or bpy.data.filepath)
    if path.endswith(("/", os.sep)) or (os.path.isdir(target) and not os.path.isfile(target + ".blend")):
        raise ToolError(f"Not saved: {target} is a directory. Pass `path` with a file name.")
    reject_backup_path(target)
    if path and not target.lower().endswith(".blend"):
        target += ".blend"
        reject_backup_path(target)
    return os.path.realpath(target) if os.path.islink(target) else target  # Blender would replace the link itself


def list_external_paths() -> list[str]:
    """Return the paths of the files that the open file refers to, except Blender's bundled brushes."""
    return [path for path in bpy.utils.blend_paths() if "essentials" not in path]


def is_open_file(path: str) -> bool:
    return is_same_file(path, bpy.data.filepath)


def describe_save_conflict(path: str, is_copy: bool) -> str:
    """Return why saving to `path` could destroy somebody's work, or "" if it cannot."""
    if not os.path.exists(path):
        return ""
    if is_copy or not is_open_file(path):
        return f"{path} exists"
    if get_file_stamp(path) != change_tracker.file_stamp:
        return f"{path} has changed on disk since Blender loaded it"
    return ""


@contextlib.contextmanager
def save_verified(path: str, is_copy: bool) -> Iterator[list[str]]:
    """Wrap a save of the open scene to `path`, and yield the names of the painted images that it packs."""
    checkpoint_store.sync_with_open_file()
    previous_path = bpy.data.filepath
    previous_stamp = change_tracker.file_stamp
    was_unsaved = change_tracker.has_unsaved_work()
    images = get_dirty_images()
    try:
        with replace_verified(path, get_preferences().filepaths.save_version), contextlib.ExitStack() as exit_stack:
            if is_copy:
                substitute_dirty_images(exit_stack)
            else:
                for image in images:
                    image_undo_guard.pack_image(image)
            yield [image.name for image in images]
    except ToolError as error:
        if bpy.data.filepath != previous_path:  # Blender has treated the truncated file as saved
            change_tracker.set_file_stamp(None)
            checkpoint_store.record_change()
            raise ToolError(f"{error} Blender now has the scene, unsaved, under that path.") from None
        change_tracker.set_file_stamp(previous_stamp)
        if was_unsaved:
            checkpoint_store.record_change()
        raise
    finally:
        update_view_layer()
        checkpoint_store.sync_with_open_file()


def iterate_save_warnings(packed_names: Sequence[str]) -> Iterator[str]:
    if packed_names:
        yield f"Painted images were packed into the file: {summarize_names(packed_names, 20)}"
    unused = [item for item in iterate_datablocks() if not item.users and item.name not in BUILTIN_DATABLOCK_NAMES]
    if unused:
        names = ", ".join(f"{type(datablock).__name__} {datablock.name!r}" for datablock in unused[:8])
        yield (
            f"Blender omits unused datablocks from the file ({len(unused)}): {names}. "
            "To keep one, set its use_fake_user and save again."
        )


@tool(4, "Save the file", is_mutating=True)
def blender_save(
    call: CallContext,
    *,
    path: Annotated[str, "Default: the open file. ~ and // work"] = "",
    copy: Annotated[bool, "Write a copy and stay in the open file"] = False,
    overwrite: Annotated[bool, "Replace another existing file"] = False,
) -> ToolResult:
    """Save with this, not from a script. It refuses to save into a .blend1 or an autosave, or over another file
    without overwrite. It keeps painted pixels and relative paths, and reports the file as read back from disk."""
    call.check_preconditions()
    target = resolve_save_path(path, copy)
    conflict = describe_save_conflict(target, copy)
    if conflict and not overwrite:
        raise ToolError(f"Not saved: {conflict}. Pass overwrite=true to replace it, or another `path`.", Outcome.EXISTS)
    change_tracker.detect_external_changes(force_snapshot=True)
    previous_paths = list_external_paths()
    with change_tracker.attribute_changes_to(ChangeSource.READ_ONLY_CALL), save_verified(target, copy) as packed_names:
        write_blend(target, copy)
    if (packed_names and not copy) or previous_paths != list_external_paths():
        change_tracker.record_external_change()  # an earlier step would lose the packed images, or break the paths
    if not copy:  # a copy is a deliberate backup, so no script may replace it
        call.client.record_written_file(target)
    warnings = list(iterate_save_warnings(packed_names))
    return ToolResult({"file": target, "bytes": os.path.getsize(target)}, warnings=warnings)


# ---------------------------------------- Undo ----------------------------------------
# A client can undo only its own latest calls, and only if nobody else has edited since.

UNDO_LIMIT_MESSAGE = "Blender's undo history ends here (Preferences > System > Undo Steps). See blender_history."


def check_undo_ownership(client_id: str, step_count: int, is_redo: bool) -> None:
    """Raise ToolError unless the next `step_count` steps to undo or redo belong to `client_id`."""
    verb = "redo" if is_redo else "undo"
    if client_id in undo_history.invalidated_clients:
        raise ToolError(
            "Nothing was changed: since your last edit the user has edited, or a file was opened, packed or moved, "
            f"and {verb} could discard their work. Reverse your change with blender_exec, or see blender_history."
        )
    steps = undo_history.get_steps(is_redo)
    owned_count = sum(1 for _ in itertools.takewhile(lambda step: step.client_id == client_id, reversed(steps)))
    if not 1 <= step_count <= owned_count:
        editor = "another agent" if owned_count < len(steps) else "the user"
        raise ToolError(
            f"Nothing was changed: `steps` is {step_count}, and since {editor}'s last edit you have {owned_count} "
            f"to {verb}."
        )


@tool(5, "Undo the agent's calls", is_mutating=True)
def blender_undo(call: CallContext, *, steps: int = 1, redo: bool = False) -> ToolResult:
    """Undo, or redo, your latest calls that changed the scene. Refuses if somebody else has edited since. A failed
    script needs no undo: it was rolled back."""
    call.check_preconditions()
    change_tracker.detect_external_changes(force_snapshot=True)
    undo_history.discard_if_stale()
    check_undo_ownership(call.client.client_id, steps, redo)
    applied_steps: list[UndoStep] = []
    warnings = []
    while len(applied_steps) < steps:
        step = undo_history.get_steps(redo)[-1]
        if step.before.copy_path and not step.after.copy_path:
            step.after.write_copy()
        point = step.after if redo else step.before
        differences = point.restore() if point.is_reachable() else None
        if differences is None:
            warnings.append(UNDO_LIMIT_MESSAGE)
            break
        if differences:
            warnings.append(f"{step.label!r} was restored only in part. What remains: {to_compact_json(differences)}")
        undo_history.move_last_step(redo)
        applied_steps.append(step)
    if not applied_steps:
        raise ToolError(f"Nothing was changed. {UNDO_LIMIT_MESSAGE}")
    tagged_uids = {uid for step in applied_steps for uid in step.tagged_uids}
    confirmed_uids = {uid for step in applied_steps for uid in step.confirmed_uids}
    change_tracker.record_edits(tagged_uids | confirmed_uids)
    change_tracker.update_baseline(change_tracker.is_undo_step_current, change_tracker.baseline)
    checkpoint_store.record_change()
    old = applied_steps[0].before if redo else applied_steps[0].after
    new = applied_steps[-1].after if redo else applied_steps[-1].before
    changes = diff_snapshots(old.snapshot, new.snapshot, tagged_uids, confirmed_uids).to_fields(call.truncator)
    labels = [step.label for step in applied_steps]
    return ToolResult({"redone" if redo else "undone": labels} | omit_empty(changes=changes), warnings=warnings)


# ---------------------------------------- Checkpoint comparison and restore ----------------------------------------
# Checkpoints go back further than undo. A restore first creates a checkpoint of the scene that it replaces.

MAX_COMPARED_OBJECTS = 40_000
MAX_CHECKPOINT_NAME_BYTES = 50
BlendFileContents = dict[str, dict[str, PropertyValues]]  # by the collection of bpy.data, then by datablock name


def serialize_for_comparison(datablock: Rna) -> PropertyValues:
    """Return `serialize_datablock`, plus the stored values that it omits as slow to read or partly derived."""
    values = serialize_datablock(datablock)
    for path in [path for path in values if path.endswith(("filepath", "filepath_raw"))]:
        values[path] = re.split(r"[/\\]", values[path])[-1]  # the compared files are in different directories
    if getattr(datablock, "shape_keys", None):  # a Key datablock cannot be loaded by name
        values["shape_keys"] = serialize_datablock(datablock.shape_keys)
    if not getattr(datablock, "use_auto_texspace", True):
        values["texspace"] = to_nested_tuple(datablock.texspace_location), to_nested_tuple(datablock.texspace_size)
    data_collection = get_data_collection_name(datablock)
    if data_collection == "images":
        values["packed_files"] = [zlib.crc32(tile.packed_file.data) for tile in datablock.packed_files]
    elif data_collection == "meshes":
        values["uv_layers"] = [(layer.active, layer.active_render) for layer in datablock.uv_layers]
        values["colors"] = datablock.attributes.active_color_name, datablock.attributes.default_color_name
    elif data_collection == "collections":
        members = [*datablock.collection_objects, *datablock.collection_children]
        values["light_linking"] = [member.light_linking.link_state for member in members]
    elif "weights" in values:
        values["weights"] = compute_weights_checksum(datablock.data.vertices)
    return values


def read_blend_contents(path: str, check_cancelled: CancelCheck) -> BlendFileContents:
    """Serialize every datablock in `path`. They are linked into temporary data, not into the open file."""
    data: Rna
    with bpy.data.temp_data() as data:
        with data.libraries.load(path, link=True) as (available, linked):
            data_collections = [
                name for name in get_data_collection_names() if name != "libraries" and hasattr(available, name)
            ]
            for data_collection in data_collections:
                setattr(linked, data_collection, list(getattr(available, data_collection)))
        contents: BlendFileContents = {}
        for data_collection in data_collections:
            for datablock in filter(None, getattr(linked, data_collection)):
                check_cancelled()
                contents.setdefault(data_collection, {})[datablock.name] = serialize_for_comparison(datablock)
        local_objects = set(linked.objects)
        for scene in filter(None, linked.scenes):
            for view_layer in scene.view_layers:
                for obj in local_objects.intersection(view_layer.objects):
                    if obj.hide_get(view_layer=view_layer):
                        contents["objects"][obj.name][f"hidden in {scene.name}, {view_layer.name}"] = True
    return contents


@worker_entry_point
def run_copy_worker(_: ParentChannel, paths: Sequence[str]) -> ToolResult:
    source_path, copy_path = paths
    bpy.ops.wm.open_mainfile(filepath=source_path, use_scripts=False)
    write_blend_copy(copy_path, keep_unused=False)
    return ToolResult({})


def read_checkpoint_contents(call: CallContext, path: str) -> BlendFileContents:
    """As `read_blend_contents`, where `path` may be the open file.

    Blender does not link from the open file, so a worker opens it and writes a copy. That also converts a file of an
    older version, as opening it did in this Blender.
    """
    if path != bpy.data.filepath:
        return read_blend_contents(path, call.raise_if_cancelled)
    with contextlib.closing(Worker()) as worker:
        copy_path = os.path.join(worker.directory, "saved.blend")
        response = worker.run(run_copy_worker, [path, copy_path], call.raise_if_cancelled)
        if response.error:
            raise ToolError(f"Nothing was done: Blender cannot read {path}. {response.error}")
        return read_blend_contents(copy_path, call.raise_if_cancelled)


def is_too_large_to_compare() -> bool:
    """Blender's time to read a file is quadratic in the object count, and the read cannot be cancelled."""
    return len(get_blend_data().objects) > MAX_COMPARED_OBJECTS


def compare_blend_files(call: CallContext, old_path: str, new_path: str) -> SnapshotDiff:
    """Return the datablocks that differ between two files. An object also counts as changed if its data has."""
    old = read_checkpoint_contents(call, old_path)
    new = read_checkpoint_contents(call, new_path)
    changed_names = {}
    for data_collection in old.keys() | new.keys():
        before = old.setdefault(data_collection, {})
        after = new.setdefault(data_collection, {})
        changed_names[data_collection] = {
            name for name in before.keys() & after.keys() if find_differing_paths(before[name], after[name])
        }
    changed_data_names: set[str] = set()
    for data_collection in (*GEOMETRY_COLLECTIONS, "lights", "cameras", "armatures"):
        changed_data_names.update(changed_names.get(data_collection, ()))
    for name in old.get("objects", {}).keys() & new.get("objects", {}).keys():
        if new["objects"][name]["data"] in changed_data_names:
            changed_names["objects"].add(name)
    changes = SnapshotDiff()
    for data_collection in sorted(changed_names):
        changes.add_names(data_collection, "added", new[data_collection].keys() - old[data_collection].keys())
        changes.add_names(data_collection, "removed", old[data_collection].keys() - new[data_collection].keys())
        changes.add_names(data_collection, "changed", changed_names[data_collection])
    return changes


def resolve_checkpoint_path(name: str) -> str:
    checkpoints = checkpoint_store.list_checkpoints()
    if name not in checkpoints:
        nearest = summarize_names(find_close_matches(name, checkpoints), 5) or "there are none yet"
        raise ToolError(f"Nothing was done: this file has no checkpoint {quote_value(name)}. Nearest names: {nearest}.")
    return checkpoints[name]


def describe_checkpoint(name: str, path: str) -> Json:
    entry = {"name": name, "age": round(time.time() - os.path.getmtime(path))}
    if not bpy.data.filepath and checkpoint_store.file_session_id not in path:
        entry["of"] = "an earlier untitled scene"
    return entry


def mark_checkpoint(name: str) -> ToolResult:
    if name in ("start", "saved"):
        raise ToolError(f"Nothing was marked: `mark` must not be the reserved name {name!r}.")
    if not name.isprintable() or len(name.encode()) > MAX_CHECKPOINT_NAME_BYTES:
        raise ToolError(
            f"Nothing was marked: `mark` must be printable text of at most {MAX_CHECKPOINT_NAME_BYTES} bytes, "
            f"got {quote_value(name)}."
        )
    with change_tracker.attribute_changes_to(ChangeSource.READ_ONLY_CALL):
        checkpoint_store.create_checkpoint(name)
    return ToolResult({"marked": name})


def compare_with_checkpoint(call: CallContext, name: str) -> ToolResult:
    if is_too_large_to_compare():
        raise ToolError(
            f"Nothing was compared: with over {MAX_COMPARED_OBJECTS:,} objects, it would block Blender for minutes."
        )
    with change_tracker.attribute_changes_to(ChangeSource.READ_ONLY_CALL), temporary_directory() as directory:
        checkpoint_path = resolve_checkpoint_path(name)
        current_path = os.path.join(directory, "current.blend")
        write_blend_copy(current_path, keep_unused=name != "saved")
        changes = compare_blend_files(call, checkpoint_path, current_path)
        return ToolResult({"changes": changes.to_fields(call.truncator)})


def restore_named_checkpoint(call: CallContext, name: str) -> ToolResult:
    with change_tracker.attribute_changes_to(ChangeSource.READ_ONLY_CALL):
        replaced_path, path = checkpoint_store.create_pre_restore_checkpoint(resolve_checkpoint_path(name))
    changes = None if is_too_large_to_compare() else compare_blend_files(call, replaced_path, path)
    checkpoint_store.restore_checkpoint(path)
    change_tracker.register_handlers()
    undo_history.clear()
    with override_window_context():
        update_view_layer()
        change_tracker.update_baseline(is_undo_step_current=False)
    checkpoint_store.record_change()
    if changes is None:
        warning = f"`changes` are not listed beyond {MAX_COMPARED_OBJECTS:,} objects."
        return ToolResult({"restored": name}, warnings=[warning])
    return ToolResult({"restored": name} | omit_empty(changes=changes.to_fields(call.truncator)))


@tool(11, "Checkpoints", is_mutating=True, truncation_hint="The counts include the omitted entries.")
def blender_history(
    call: CallContext,
    *,
    mark: Annotated[str, "Create a checkpoint with this name"] = "",
    compare: Annotated[str, "List the changes since this checkpoint"] = "",
    restore: Annotated[str, "Load this checkpoint. The saved file is unchanged"] = "",
) -> ToolResult:
    """Checkpoints, which survive the user's edits and restarts. With no argument, lists them with their age in
    seconds: `start` (before your first change), `saved` (the file on disk), your marks, and automatic copies by time.
    `restore` replaces the whole scene, the user's edits too, and first marks `before restore`."""
    if sum(map(bool, (mark, compare, restore))) > 1:
        raise ToolError("Nothing was done. Pass only one of `mark`, `compare` and `restore`.")
    if mark or restore:
        call.check_preconditions()
    create_directory(CHECKPOINT_DIRECTORY)
    if restore:
        return restore_named_checkpoint(call, restore)
    if compare:
        return compare_with_checkpoint(call, compare)
    if mark:
        return mark_checkpoint(mark)
    entries = [describe_checkpoint(name, path) for name, path in checkpoint_store.list_checkpoints().items()]
    entries.sort(key=lambda entry: entry["age"])
    return ToolResult({"checkpoints": call.truncator.take_first(entries, 100, "checkpoints")})


# ======================================== Geometry analysis ========================================
# Numpy kernels for rasterization, distance, penetration and mesh topology, and blender_check, which is built on them.
# Bounds are axis-aligned boxes (..., 2, 3): the minimum corner, then the maximum. Planes are (..., 4): normal, offset.

# ---------------------------------------- Rasterization ----------------------------------------
# A software rasterizer for clip-space geometry. It needs no GPU. Pixel rows run from bottom to top, as in Blender.

ImageSize = tuple[int, int]  # width, height


def expand_run_lengths(run_lengths: Array) -> tuple[Array, Array]:
    """Return the run index and the offset within that run of each element of consecutive runs of `run_lengths`."""
    run_indices = np.repeat(np.arange(len(run_lengths)), run_lengths)
    run_starts = run_lengths.cumsum() - run_lengths
    return run_indices, np.arange(len(run_indices)) - run_starts[run_indices]


def iterate_fragments(
    clip_points: Array, triangles: Array, size: ImageSize, check_cancelled: CancelCheck
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield batches of the flat pixel index, depth and triangle index of each pixel that `triangles` (m, 3) cover.

    `clip_points` is (n, 4). In homogeneous pixel coordinates, a triangle's three edges and the near and far planes are
    five half-planes. Each scanline is intersected with them, so no triangle has to be clipped first.
    """
    width, height = size
    clip_points = np.asfortranarray(clip_points)
    w = clip_points[:, 3:]
    homogeneous_xy = (clip_points[:, :2] + w) * size / 2 - w / 2  # pixel centers are integers multiplied by w
    with np.errstate(all="ignore"):
        projected = np.where(w > 0, homogeneous_xy / w, np.nan)  # a vertex behind the camera can project anywhere
        projected_corners = take_rows(projected, triangles)
        low: Array = np.fmax(np.ceil(projected_corners.min(1)), 0)
        high: Array = np.fmin(np.floor(projected_corners.max(1)), (width - 1, height - 1))
        extents = high - low + 1
        candidates = np.flatnonzero((extents[:, 0] > 0) & (extents[:, 1] > 0))
        candidates = candidates[(clip_points[triangles[candidates], 3] > 0).any(1)]
        homogeneous = np.column_stack([homogeneous_xy, w])
        batch_starts = np.flatnonzero(np.diff(extents[candidates].prod(1).cumsum() // 4e6)) + 1
        for batch in np.split(candidates, batch_starts):
            check_cancelled()
            corners = homogeneous[triangles[batch]]
            edge_functions = cross(corners[:, [1, 2, 0]], corners[:, [2, 0, 1]])
            edge_functions /= dot(edge_functions[:, 0], corners[:, 0])[:, None, None]
            z = (clip_points[triangles[batch], 2:3] * edge_functions).sum(1, keepdims=True)
            half_planes = np.concatenate([edge_functions, [0, 0, 1] + z, [0, 0, 1] - z], axis=1)
            row_triangles, y = expand_run_lengths(extents[batch, 1].astype(int))
            y += low[batch, 1].astype(int)[row_triangles]
            slopes = half_planes[:, :, 0].T[:, row_triangles]
            intercepts = half_planes[:, :, 1].T[:, row_triangles] * y + half_planes[:, :, 2].T[:, row_triangles] + 1e-12
            roots = -intercepts / slopes
            left = np.ceil(np.where(slopes > 0, roots, 0).max(0).clip(0, width))
            right = np.floor(np.where(slopes < 0, roots, width).min(0).clip(-1, width - 1))
            has_pixels = np.isfinite(intercepts).all(0) & ((slopes != 0) | (intercepts >= 0)).all(0) & (right >= left)
            rows, x = expand_run_lengths(np.where(has_pixels, right - left + 1, 0).astype(int))
            x += left.astype(int)[rows]
            depths = z[row_triangles, 0, 0][rows] * x + (z[row_triangles, 0, 1] * y + z[row_triangles, 0, 2])[rows]
            yield (y * width)[rows] + x, depths, batch[row_triangles][rows]


def rasterize_triangles(
    clip_points: Array, triangles: Array, size: ImageSize, check_cancelled: CancelCheck
) -> tuple[Array, Array]:
    """Return the depth and the index of the nearest triangle at each pixel (height, width), or infinity and -1."""
    width, height = size
    depth_buffer = np.full(width * height, np.inf)
    index_buffer = np.full(width * height, -1)
    for pixels, depths, triangle_indices in iterate_fragments(clip_points, triangles, size, check_cancelled):
        np.minimum.at(depth_buffer, pixels, depths)
        is_nearest = depths == depth_buffer[pixels]
        index_buffer[pixels[is_nearest]] = triangle_indices[is_nearest]
    return depth_buffer.reshape(height, width), index_buffer.reshape(height, width)


def clip_lines_to_frustum(lines: Array) -> tuple[Array, Array]:
    """Clip `lines` (n, 2, 4) by the Liang-Barsky method. Return their normalized device starts and ends (m, 3)."""
    starts = lines[:, 0]
    directions = lines[:, 1] - starts
    with np.errstate(all="ignore"):
        distances, rates = (np.hstack([v[:, 3:] + v[:, :3], v[:, 3:] - v[:, :3]]) for v in (starts, directions))
        t_enter = np.where(rates > 0, -distances / rates, 0).max(1, initial=0)
        t_exit = np.where(rates < 0, -distances / rates, 1).min(1, initial=1)
    is_visible = (t_enter <= t_exit) & ((rates != 0) | (distances >= 0)).all(1)
    first, last = (starts[is_visible] + t[is_visible, None] * directions[is_visible] for t in (t_enter, t_exit))
    return first[:, :3] / first[:, 3:], last[:, :3] / last[:, 3:]


def rasterize_lines(lines: Array, size: ImageSize) -> Iterator[tuple[Array, Array, Array]]:
    """Yield batches of the x, y and depth of the pixels along clip-space `lines` (n, 2, 4)."""
    starts, ends = clip_lines_to_frustum(lines)
    sample_counts = (abs(ends - starts)[:, :2] * size / 2).max(1, initial=0).astype(int) + 2
    for batch in np.array_split(np.arange(len(starts)), 1 + sample_counts.sum() // 2_000_000):
        line_indices, steps = expand_run_lengths(sample_counts[batch])
        fractions = steps / (sample_counts[batch][line_indices] - 1)
        points = starts[batch][line_indices] + (ends[batch] - starts[batch])[line_indices] * fractions[:, None]
        x, y = ((points[:, :2] + 1) / 2 * size).clip(0, np.array(size) - 1).astype(int).T
        yield x, y, points[:, 2]


def uv_to_clip_space(points: Array) -> Array:
    """Convert `points` (..., 2) to clip space (..., 4), so that the unit square fills the image."""
    return np.concatenate([2 * points - 1, np.broadcast_to([0.0, 1.0], (*points.shape[:-1], 2))], axis=-1)


# ---------------------------------------- Bounding boxes ----------------------------------------

BOX_TREE_FANOUT = 4  # children of each node of a BoxTree
PAIR_BATCH_SIZE = 2048


def compute_bounds_distance(a: Array, b: Array, downward: bool = False) -> Array:
    """Return the distance between bounds (..., 2, 3), which is a lower bound for anything that they contain.

    With `downward`, it is measured from `a` along -Z, and is infinite if no part of `b` is below `a`.
    """
    gaps = reduce_maximum(a[..., 0, :] - b[..., 1, :], b[..., 0, :] - a[..., 1, :])
    gaps = np.maximum(gaps, 0)
    if downward:
        is_beside = gaps[..., 0] + gaps[..., 1] > 0
        return np.where(is_beside | (b[..., 0, 2] > a[..., 1, 2]), np.inf, gaps[..., 2])
    return compute_norm(gaps)


def compute_bounds_overlap(a: Array, b: Array) -> float:
    """Return the shortest translation along an axis that separates two bounds (2, 3). It is negative across a gap."""
    return float(np.minimum(a[1] - b[0], b[1] - a[0]).min())


def intersect_bounds(a: Array, b: Array) -> Array:
    """Return the intersection of two bounds (2, 3), or of paired bounds (n, 2, 3). It is inverted across a gap."""
    intersection: Array = np.minimum(a, b)
    intersection[..., 0, :] = np.maximum(a[..., 0, :], b[..., 0, :])
    return intersection


def merge_finite_bounds(bounds: Array) -> Array:
    """As `merge_bounds`, for `bounds` (n, 2, 3) of which at least one is known to be finite."""
    merged = merge_bounds(bounds)
    assert merged is not None
    return merged


def compute_triangle_bounds(corners: Array) -> Array:
    return np.stack([corners.min(1), corners.max(1)], axis=1)


def compute_group_bounds(bounds: Array, group_ids: Array) -> Array:
    """Return the union of `bounds` (n, 2, 3) for each group. `group_ids` (n,) must be consecutive from 0."""
    order = group_ids.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(group_ids[order], prepend=-1))
    bounds = take_rows(bounds, order)
    return np.stack([np.minimum.reduceat(bounds[:, 0], starts), np.maximum.reduceat(bounds[:, 1], starts)], axis=1)


def argsort_morton(points: Array) -> Array:
    """Return the indices that sort `points` (n, 3) along a Z-order curve, which keeps most neighbors together."""
    low, high = compute_point_bounds(points)
    cells = ((points - low) * (1023 / ((high - low).max() + 1e-30))).astype("i4")
    for shift, mask in ((16, 0x30000FF), (8, 0x300F00F), (4, 0x30C30C3), (2, 0x9249249)):
        cells = (cells | cells << shift) & mask  # spreads ten bits over every third bit position
    return np.asarray((cells[:, 0] | cells[:, 1] << 1 | cells[:, 2] << 2).argsort())


class BoxTree:
    """A bounding volume hierarchy: `bounds` (n, 2, 3) in Morton order, grouped by BOX_TREE_FANOUT at each level."""

    def __init__(self, bounds: Array) -> None:
        if len(bounds) > BOX_TREE_FANOUT**2:
            self.leaf_order = argsort_morton(bounds[:, 0] + bounds[:, 1])
        else:
            self.leaf_order = np.arange(len(bounds))
        self.levels = []  # leaves first, each of shape (parent count, BOX_TREE_FANOUT, 2, 3)
        bounds = take_rows(bounds, self.leaf_order)
        while len(bounds) > 1:
            padded = np.concatenate([bounds, create_empty_bounds(-len(bounds) % BOX_TREE_FANOUT)])
            level = np.asfortranarray(padded.reshape(-1, BOX_TREE_FANOUT, 2, 3))
            self.levels.append(level)
            bounds = np.stack([level[:, :, 0].min(1), level[:, :, 1].max(1)], axis=1)
        self.root_bounds = bounds[None]

    def get_child_bounds(self, level: int, parents: Array) -> Array:
        """Return the bounds of the children of `parents`. At a `level` above the root, the only child is the root."""
        return take_rows(self.levels[level] if level < len(self.levels) else self.root_bounds, parents)

    def iterate_pairs_within(
        self, other: BoxTree, get_max_distance: Callable[[], float], downward: bool = False
    ) -> Iterator[tuple[Array, Array]]:
        """Yield batches of the index pairs nearer than `get_max_distance()`, nearest first. The limit may decrease."""
        root = np.zeros(1, int)
        stack = [(max(len(self.levels), len(other.levels), 1), root, root, np.zeros(1))]
        while stack:
            level, i, j, distances = stack.pop()
            near = np.flatnonzero(distances < get_max_distance())
            if len(near) > PAIR_BATCH_SIZE:
                near, deferred = np.split(near[distances[near].argpartition(PAIR_BATCH_SIZE)], [PAIR_BATCH_SIZE])
                stack.append((level, i[deferred], j[deferred], distances[deferred]))
            if not len(near):
                continue
            i, j = i[near], j[near]
            if not level:
                yield self.leaf_order[i], other.leaf_order[j]
                continue
            bounds_i, bounds_j = self.get_child_bounds(level - 1, i), other.get_child_bounds(level - 1, j)
            distances = compute_bounds_distance(bounds_i[:, :, None], bounds_j[:, None], downward).T
            is_near: Array = distances < get_max_distance()
            child_j, child_i, pair = np.nonzero(is_near)
            children = i[pair] * BOX_TREE_FANOUT + child_i, j[pair] * BOX_TREE_FANOUT + child_j
            stack.append((level - 1, *children, distances[is_near]))


def find_overlapping_bounds(bounds: Array, margins: Array) -> list[tuple[int, int]]:
    """Return the sorted index pairs i < j of `bounds` (n, 2, 3) that touch after expanding each by `margins` (n,)."""
    if not len(bounds):
        return []
    tree = BoxTree(bounds + margins[:, None, None] * [[-1], [1]])
    batches = tree.iterate_pairs_within(tree, lambda: 1e-30)
    return sorted(pair for i, j in batches for pair in zip(i[i < j].tolist(), j[i < j].tolist()))


def subsample(items: Array, max_count: int) -> Array:
    return items[:: max(math.ceil(len(items) / max_count), 1)]


def sample_points_in_bounds(points: Array, bounds: Array, max_count: int, margin: float = 0) -> Array:
    is_inside = ((points >= bounds[0] - margin) & (points <= bounds[1] + margin)).all(1)
    return points[subsample(is_inside.nonzero()[0], max_count)]


# ---------------------------------------- Triangle kernels ----------------------------------------
# Exact float64 distance and clipping. Triangles are arrays of corners (n, 3, 3); two such arrays are paired by row.


def roll_corners(corners: Array) -> Array:
    """Return the next corner for each corner of polygons (n, corner count, ...)."""
    return np.concatenate([corners[:, 1:], corners[:, :1]], axis=1)


def clamp_to_unit_range(values: Array) -> Array:
    """Clamp `values` to [0, 1]. NaN, which parallel edges produce, becomes 0."""
    return np.fmin(np.fmax(values, 0), 1)


def compute_plane_distances(corners: Array, planes: Array) -> Array:
    """Return the signed distances (n, 3) of triangles' `corners` from their paired `planes` (n, 4)."""
    return np.asarray(dot(corners, planes[:, None, :3]) - planes[:, 3:])


def compute_plane_clearance(corners: Array, planes: Array) -> Array:
    """Return each triangle's distance (n,) from its plane, a lower bound for anything in it; negative if it crosses."""
    heights = compute_plane_distances(corners, planes)
    return np.asarray(np.maximum(heights.min(1), -heights.max(1)))


def intersect_edges_with_plane(
    starts: Array, ends: Array, start_heights: Array, end_heights: Array
) -> tuple[Array, Array]:
    """Return where edges (..., 3) meet a plane, from the signed distances (...) of their endpoints.

    The results are the points (..., 3) and their fractions (...) along each edge, which are in [0, 1] if it crosses.
    """
    fractions = start_heights / (start_heights - end_heights)
    return starts + (ends - starts) * fractions[..., None], fractions


class Separation(NamedTuple):
    distance: float
    midpoint: Array | None = None  # of the closest pair of points


def compute_triangle_separation(a: Array, b: Array, downward: bool) -> Separation:
    """Return the minimum distance over non-intersecting paired triangles, from edge-edge and vertex-face candidates.

    With `downward`, it is measured from `a` along -Z: the candidates are found in the XY projection and must coincide.
    """
    axes = slice(2 if downward else 3)

    def dot_projected(u: Array, v: Array) -> Array:
        return dot(u[..., axes], v[..., axes])[..., None]

    def compute_dot_products(u: Array, v: Array, w: Array) -> list[Array]:
        return [dot_projected(*pair) for pair in ((u, u), (u, v), (v, v), (u, w), (v, w))]

    def select_closest(points_a: Array, points_b: Array, is_valid: Array | bool) -> Separation:
        offsets = points_a - points_b
        distances = np.sqrt(dot_projected(offsets, offsets))
        if downward:
            is_valid = is_valid & (distances < 1e-7) & (offsets[..., 2:] >= 0)
            distances = offsets[..., 2:]
        distances = np.where(is_valid, distances, np.inf)[..., 0]
        closest = np.unravel_index(distances.argmin(), distances.shape)
        return Separation(float(distances[closest]), points_a[closest] - offsets[closest] / 2)

    def compute_edge_separation() -> Separation:
        starts_a, starts_b = a[:, :, None], b[:, None]
        u = roll_corners(a)[:, :, None] - starts_a
        v = roll_corners(b)[:, None] - starts_b
        uu, uv, vv, uw, vw = compute_dot_products(u, v, starts_b - starts_a)
        s = clamp_to_unit_range((uw * vv - vw * uv) / (uu * vv - uv * uv))
        t = clamp_to_unit_range((s * uv - vw) / vv)
        s = clamp_to_unit_range((t * uv + uw) / uu)
        return select_closest(starts_a + s * u, starts_b + t * v, is_valid=True)

    def project_onto_faces(corners: Array, faces: Array) -> tuple[Array, Array]:
        """Return the projections of `corners` onto the planes of `faces`, and whether each is inside its face."""
        origins = faces[:, :1]
        u, v = faces[:, 1:2] - origins, faces[:, 2:] - origins
        uu, uv, vv, uw, vw = compute_dot_products(u, v, corners - origins)
        determinant = uu * vv - uv * uv
        s = (uw * vv - vw * uv) / determinant
        t = (vw * uu - uw * uv) / determinant
        return origins + s * u + t * v, (s >= 0) & (t >= 0) & (s + t <= 1)

    with np.errstate(all="ignore"):
        points_b, is_inside_b = project_onto_faces(a, b)
        points_a, is_inside_a = project_onto_faces(b, a)
        candidates = [
            compute_edge_separation(),
            select_closest(a, points_b, is_inside_b),
            select_closest(points_a, b, is_inside_a),
        ]
    return min(candidates, key=lambda separation: separation.distance)


def compute_point_distance(point: Array, corners: Array, normals: Array) -> float:
    """Return the distance from `point` (3,) to the nearest of the triangles `corners`, given unit `normals` (n, 3)."""
    corners = corners - point
    normals = normals[:, None]
    edges = roll_corners(corners) - corners
    edge_points = corners - edges * (dot(corners, edges) / (dot(edges, edges) + 1e-60)).clip(-1, 0)[..., None]
    is_over_face = (dot(cross(corners, edges), normals) > 0).all(1)
    face_distances = abs(dot(corners, normals)[is_over_face])
    return float(min(compute_norm(edge_points).min(initial=np.inf), face_distances.min(initial=np.inf)))


class EdgeIntersections(NamedTuple):
    """Edges that pass through triangles from the front side to the back."""

    points: Array
    endpoints: Array  # of each edge, behind the triangle
    depths: Array  # of the endpoints behind the triangle's plane


def intersect_edges_with_triangles(corners: Array, faces: Array, face_planes: Array) -> EdgeIntersections:
    """Return where the edges of the triangles `corners` enter the paired triangles `faces`."""
    heights = compute_plane_distances(corners, face_planes)
    pairs, starts = np.nonzero((heights > 0) & (roll_corners(heights) < 0))
    ends = (starts + 1) % 3
    endpoints = corners[pairs, ends]
    end_heights = heights[pairs, ends]
    points, _ = intersect_edges_with_plane(endpoints, corners[pairs, starts], end_heights, heights[pairs, starts])
    faces = take_rows(faces, pairs)
    edge_normals = cross(take_rows(face_planes, pairs)[:, None, :3], roll_corners(faces) - faces)
    inside = np.flatnonzero(dot(points[:, None] - faces, edge_normals).min(1) >= 0)
    return EdgeIntersections(points[inside], endpoints[inside], -end_heights[inside])


def compute_overlap_areas(a: Array, b: Array, normals: Array) -> tuple[Array, Array]:
    """Return the intersection areas (n,) of paired coplanar triangles, and the centroids (n, 3) relative to `b[:, 0]`.

    `a` is clipped by each edge of `b` (Sutherland-Hodgman). A clipped corner is moved onto the edge instead of being
    removed, so that all polygons have the same corner count.
    """
    polygons = a - b[:, :1]
    b = b - b[:, :1]
    for corner in range(3):
        edge_normals = normalize_vectors(cross(normals, b[:, (corner + 1) % 3] - b[:, corner]))[:, None]
        heights = dot(polygons - b[:, corner, None], edge_normals)
        next_heights = roll_corners(heights)
        clamped = polygons - np.minimum(heights, 0)[..., None] * edge_normals
        with np.errstate(all="ignore"):
            crossings, _ = intersect_edges_with_plane(polygons, roll_corners(polygons), heights, next_heights)
        inserted = np.where((heights * next_heights < 0)[..., None], crossings, clamped)
        polygons = np.stack([clamped, inserted], axis=2).reshape(len(a), -1, 3)
    next_corners = roll_corners(polygons)
    fan_areas = dot(cross(polygons, next_corners), normals[:, None]) / 2
    areas = fan_areas.sum(1)
    moments = (fan_areas[..., None] * (polygons + next_corners) / 3).sum(1)
    return areas, moments / np.maximum(areas, 1e-30)[:, None]


def concatenate_instances(meshes: Iterable[tuple[Array, Array, Array]], corner_count: int) -> tuple[Array, Array]:
    """Return the world-space vertices and the elements (edges or triangles) of all instances of `meshes`.

    Each mesh is its vertices (n, 3), its elements (m, `corner_count`) and its instance matrices (k, 4, 4).
    """
    all_vertices = [np.empty((0, 3))]
    all_elements = [np.empty((0, corner_count), int)]
    vertex_count = 0
    for vertices, elements, matrices in meshes:
        if len(elements):
            offsets = vertex_count + len(vertices) * np.arange(len(matrices))
            all_vertices.append(transform_points(vertices, matrices))
            all_elements.append((elements + offsets[:, None, None]).reshape(-1, corner_count))
            vertex_count += len(all_vertices[-1])
    return np.concatenate(all_vertices), np.concatenate(all_elements)


# ---------------------------------------- Surface queries ----------------------------------------
# Contact, distance, penetration and coplanar overlap of two surfaces in world space. Blender's BVHTree provides
# triangle overlap, nearest points and ray casts, in C. `triangle_pairs` (n, 2) index the two surfaces' triangles.

QUICK_DEPTH_SAMPLES = 8  # points from each source that are tested for penetration depth
FULL_DEPTH_SAMPLES = 64


def compute_contact_tolerance(bounds: Array) -> float:
    """Return the distance that counts as contact: 0.1 mm, less for `bounds` under 10 cm, more if float32 is coarser."""
    low, high = bounds.tolist()
    tolerance = min(1e-4 / get_meters_per_unit(), math.dist(low, high) / 1000)
    return float(max(tolerance, 5e-7 * max(map(abs, low + high))))


class ShellMesh(NamedTuple):
    """A triangle mesh that is divided into shells (connected components)."""

    vertices: Array
    triangles: Array
    shell_ids: Array  # of each triangle, consecutive from 0

    def extract_submesh(self, triangle_indices: Array) -> ShellMesh:
        vertex_indices, triangles = np.unique(self.triangles[triangle_indices], return_inverse=True)
        shell_ids = np.zeros(len(triangle_indices), int)
        return ShellMesh(take_rows(self.vertices, vertex_indices), triangles.reshape(-1, 3), shell_ids)


def build_bvh(mesh: ShellMesh) -> Rna:
    with contextlib.ExitStack() as exit_stack:
        if gc.isenabled():  # allocating this many small lists would trigger repeated full garbage collections
            gc.disable()
            exit_stack.callback(gc.enable)
        return BVHTree.FromPolygons(mesh.vertices.tolist(), mesh.triangles.tolist(), all_triangles=True)


class Surface:
    """World-space triangles with lazily computed derived data. The normals of a solid point outward."""

    def __init__(self, bounds: Array, is_solid: bool, build_mesh: Callable[[], ShellMesh]) -> None:
        self.bounds = bounds
        self.is_solid = is_solid
        self.build_mesh = build_mesh
        self.diagonal = math.dist(*bounds.tolist())
        self.tolerance = compute_contact_tolerance(bounds)

    @functools.cached_property
    def mesh(self) -> ShellMesh:
        return self.build_mesh()

    @functools.cached_property
    def triangle_vertices(self) -> Array:
        return take_rows(self.mesh.vertices, self.mesh.triangles)

    @functools.cached_property
    def shell_sample_points(self) -> Array:
        """One vertex of each shell (shell count, 3)."""
        triangle_by_shell = np.zeros(self.mesh.shell_ids.max() + 1, int)
        triangle_by_shell[self.mesh.shell_ids] = np.arange(len(self.mesh.shell_ids))
        return take_rows(self.mesh.vertices, self.mesh.triangles[triangle_by_shell, 0])

    @functools.cached_property
    def triangle_bounds(self) -> Array:
        return compute_triangle_bounds(self.triangle_vertices)

    @functools.cached_property
    def planes(self) -> Array:
        """The unit normal and offset of each triangle (n, 4)."""
        normals = normalize_vectors(compute_area_vectors(self.triangle_vertices))
        return np.vstack([normals.T, dot(normals, self.triangle_vertices[:, 0])]).T

    @functools.cached_property
    def inward_directions(self) -> tuple[Array, Array]:
        """For each vertex, the direction into the solid, and the direction away from an open surface's boundary.

        The first is the negated angle-weighted normal. The second is the sum of the corner bisectors, which cancel at
        every vertex that is not on a boundary.
        """
        vertices, triangles, _ = self.mesh
        to_next = normalize_vectors(roll_corners(self.triangle_vertices) - self.triangle_vertices)
        to_previous = -roll_corners(roll_corners(to_next))
        angles = np.arccos(dot(to_next, to_previous).clip(-1, 1))[..., None]

        def sum_by_vertex(vectors: Array) -> Array:
            return np.array([np.bincount(triangles.T.ravel(), axis.ravel(), len(vertices)) for axis in vectors.T]).T

        into_solid = normalize_vectors(sum_by_vertex(angles * -self.planes[:, None, :3]))
        if self.is_solid:
            return into_solid, np.zeros_like(vertices)
        from_boundary = sum_by_vertex(np.sin(angles / 2) * normalize_vectors(to_next + to_previous))
        return into_solid, from_boundary.clip(-2, 2)

    @functools.cached_property
    def bvh(self) -> Rna:
        return build_bvh(self.mesh)

    def offset_vertices_inward(self, tolerance_multiple: int) -> Array:
        into_solid, from_boundary = self.inward_directions
        offsets = tolerance_multiple * into_solid + 2 * abs(tolerance_multiple) * from_boundary
        return np.asarray(self.mesh.vertices + self.tolerance * offsets)

    def build_offset_bvh(self, tolerance_multiple: int, triangle_indices: Array) -> Rna:
        """Return a BVHTree of `triangle_indices`, offset inward by `tolerance_multiple` times the tolerance."""
        offset_mesh = self.mesh._replace(vertices=self.offset_vertices_inward(tolerance_multiple))
        return build_bvh(offset_mesh.extract_submesh(triangle_indices))

    def get_triangles(self, triangle_indices: Array) -> Array:
        return take_rows(self.triangle_vertices, triangle_indices)

    def get_planes(self, triangle_indices: Array) -> Array:
        return take_rows(self.planes, triangle_indices)

    def find_triangles_near(self, bounds: Array, margin: float) -> Array:
        """Return the indices of the triangles whose bounds are within `margin` of `bounds` on every axis."""
        low, high = self.triangle_bounds.transpose(1, 0, 2)
        return np.flatnonzero(((low <= bounds[1] + margin) & (high >= bounds[0] - margin)).all(1))

    def contains_point(self, point: Sequence[float], min_winding: int = 1) -> bool:
        """Return True if `point` is inside at least `min_winding` shells, by the majority of three ray casts."""

        def is_inside_along(*components: float) -> bool:
            direction = mathutils.Vector(components)
            winding = 0
            hit, hit_normal, _, _ = self.bvh.ray_cast(point, direction)
            for _ in range(100):
                if hit is None:
                    break
                # Coincident faces count once for each orientation, so an exit and an entry cancel.
                normals = [normal for _, normal, _, _ in self.bvh.find_nearest_range(hit, self.tolerance / 2)]
                winding += sum({1 if normal.dot(direction) > 0 else -1 for normal in (hit_normal, *normals)})
                hit, hit_normal, _, _ = self.bvh.ray_cast(hit + direction * self.tolerance, direction)
            return winding >= min_winding

        is_inside = is_inside_along(0.53, 0.31, 0.79)
        if is_inside == is_inside_along(-0.71, 0.59, -0.38):
            return is_inside
        return is_inside_along(0.23, -0.93, -0.29)

    def compute_distance(self, point: Array, upper_bound: float) -> float:
        """Return the float64 distance to `point`. BVHTree can greatly overestimate it for a long, thin triangle."""
        near = self.find_triangles_near(np.array([point, point]), upper_bound + self.tolerance)
        return compute_point_distance(point, self.get_triangles(near), self.get_planes(near)[:, :3])

    def compute_signed_distance(self, point: Sequence[float]) -> float:
        """Return the distance from `point` to the nearest face, positive inside. The sign can be wrong at an edge."""
        closest_point, normal, _, distance = self.bvh.find_nearest(point)
        if closest_point is None:
            return -math.inf
        return float(distance if normal.dot(closest_point) > normal.dot(point) else -distance)


def find_intersecting_triangles(bvh_a: Rna, bvh_b: Rna) -> Array:
    """Return the sorted index pairs (n, 2) of the triangles that intersect, including some that only touch."""
    pairs = np.fromiter(itertools.chain.from_iterable(bvh_a.overlap(bvh_b)), int).reshape(-1, 2)
    return pairs[(pairs[:, 0] << 32 | pairs[:, 1]).argsort()] if len(pairs) else pairs


class IntersectionSegments(NamedTuple):
    """The line segments in which paired triangles intersect."""

    midpoints: Array
    margins: Array  # the minimum of a segment's length and of each triangle's extent on either side of the other


def compute_intersection_segments(a: Surface, b: Surface, triangle_pairs: Array) -> IntersectionSegments:
    """Each triangle meets the other's plane in an interval of the same line. Return the intervals' intersections."""
    i, j = triangle_pairs.T
    planes_a, planes_b = a.get_planes(i), b.get_planes(j)
    directions = normalize_vectors(cross(planes_a[:, :3], planes_b[:, :3]))
    interval_starts = []
    interval_ends = []
    extents = []
    with np.errstate(all="ignore"):
        for corners, planes in ((a.get_triangles(i), planes_b), (b.get_triangles(j), planes_a)):
            heights = compute_plane_distances(corners, planes)
            points, t = intersect_edges_with_plane(corners, roll_corners(corners), heights, roll_corners(heights))
            positions = np.where((t >= 0) & (t <= 1), dot(points, directions[:, None]), np.nan)
            interval_starts.append(np.fmin.reduce(positions, axis=1))
            interval_ends.append(np.fmax.reduce(positions, axis=1))
            extents += [heights.max(1), -heights.min(1)]
        starts, ends = reduce_maximum(*interval_starts), reduce_minimum(*interval_ends)
        anchors = np.arange(len(triangle_pairs)), np.isfinite(positions).argmax(1)  # a point of the interval of `b`
        midpoints = points[anchors] + directions * ((starts + ends) / 2 - positions[anchors])[:, None]
    return IntersectionSegments(midpoints, np.nan_to_num(reduce_minimum(ends - starts, *extents), nan=-np.inf))


def find_intersection_point(a: Surface, b: Surface, triangle_pairs: Array) -> Array:
    """Return a point on both surfaces: the midpoint of the sampled intersection segment with the largest margin."""
    sampled_pairs = subsample(triangle_pairs, 200)
    midpoints, margins = compute_intersection_segments(a, b, sampled_pairs)
    if margins.max() > 0:
        return np.asarray(midpoints[margins.argmax()])
    i, j = sampled_pairs.T
    return np.asarray(compute_triangle_separation(a.get_triangles(i), b.get_triangles(j), downward=False).midpoint)


def iterate_candidate_pairs(
    a: Surface,
    indices_a: Array,
    b: Surface,
    indices_b: Array,
    get_max_distance: Callable[[], float],
    downward: bool = False,
) -> Iterator[tuple[Array, Array]]:
    """Yield batches of the pairs from `indices_a` and `indices_b` whose bounds are nearer than `get_max_distance()`."""
    bounds_a, bounds_b = take_rows(a.triangle_bounds, indices_a), take_rows(b.triangle_bounds, indices_b)
    if len(indices_a) * len(indices_b) <= 8 * PAIR_BATCH_SIZE:  # comparing all pairs is faster than building trees
        i, j = np.nonzero(compute_bounds_distance(bounds_a[:, None], bounds_b[None], downward) < get_max_distance())
        batches: Iterable[tuple[Array, Array]] = [(i, j)] if len(i) else []
    else:
        batches = BoxTree(bounds_a).iterate_pairs_within(BoxTree(bounds_b), get_max_distance, downward)
    return ((indices_a[i], indices_b[j]) for i, j in batches)


def estimate_separation(a: Surface, b: Surface) -> Separation:
    """Return an upper bound of the distance by alternating nearest-point queries. It rules out most triangles."""
    point_a = a.bvh.find_nearest(b.bounds.mean(0).tolist())[0]
    for _ in range(3):
        point_b = b.bvh.find_nearest(point_a)[0]
        point_a, _, _, distance = a.bvh.find_nearest(point_b)
    tolerance = max(a.tolerance, b.tolerance)  # BVHTree computes in float32
    return Separation(distance + tolerance, np.array(point_a + point_b) / 2)


def estimate_downward_separation(a: Surface, b: Surface) -> Separation:
    """Return an upper bound of the distance from `a` down to `b`, by ray casts from sampled vertices of `a`."""
    closest = Separation(math.inf)
    for point in subsample(a.mesh.vertices, 64).tolist():
        hit, _, _, distance = b.bvh.ray_cast(point, (0, 0, -1))
        if hit is not None and distance + a.tolerance < closest.distance:
            closest = Separation(distance + a.tolerance, (np.array(hit) + point) / 2)
    return closest


def compute_surface_separation(
    a: Surface,
    b: Surface,
    check_cancelled: CancelCheck,
    max_distance: float = math.inf,
    downward: bool = False,
    stop_distance: float = 0,
) -> Separation:
    """Return the exact distance between `a` and `b`, capped at `max_distance`, by branch and bound.

    The search ends early at any distance of at most `stop_distance`.
    """
    estimate = estimate_downward_separation(a, b) if downward else estimate_separation(a, b)
    closest = estimate if estimate.distance < max_distance else Separation(max_distance)

    def get_search_distance() -> float:
        return closest.distance - 1e-9 if closest.distance > stop_distance else 0

    indices_a = np.flatnonzero(compute_bounds_distance(a.triangle_bounds, b.bounds, downward) < get_search_distance())
    indices_b = np.flatnonzero(compute_bounds_distance(a.bounds, b.triangle_bounds, downward) < get_search_distance())
    for i, j in iterate_candidate_pairs(a, indices_a, b, indices_b, get_search_distance, downward):
        check_cancelled()
        is_near = compute_plane_clearance(a.get_triangles(i), b.get_planes(j)) < get_search_distance()
        i, j = i[is_near], j[is_near]
        is_near = compute_plane_clearance(b.get_triangles(j), a.get_planes(i)) < get_search_distance()
        if is_near.any():
            separation = compute_triangle_separation(a.get_triangles(i[is_near]), b.get_triangles(j[is_near]), downward)
            if separation.distance < closest.distance:
                closest = separation
    return closest


def has_shell_inside(inner: Surface, outer: Surface) -> bool:
    """Return True if a shell of `inner` is inside `outer`. Without an intersection, one point per shell decides."""
    if not outer.is_solid:
        return False
    return any(map(outer.contains_point, sample_points_in_bounds(inner.shell_sample_points, outer.bounds, 32).tolist()))


def has_contact_fast(small: Surface, large: Surface) -> bool:
    """Return True if a sampled vertex is within `small.tolerance`, faces intersect, or `small` is inside `large`."""
    for surface, other in ((small, large), (large, small)):
        for point in sample_points_in_bounds(surface.mesh.vertices, other.bounds, 16, small.tolerance).tolist():
            if other.bvh.find_nearest(point, small.tolerance)[0] is not None:
                return True
    return bool(small.bvh.overlap(large.bvh)) or has_shell_inside(small, large)


def has_contact_exact(small: Surface, large: Surface, check_cancelled: CancelCheck) -> bool:
    tolerance = small.tolerance
    separation = compute_surface_separation(small, large, check_cancelled, 1.001 * tolerance, stop_distance=tolerance)
    return separation.distance <= tolerance


class Penetration(NamedTuple):
    depth: float
    point: Array


def sample_penetration_points(inner: Surface, outer: Surface, triangle_pairs: Array, sample_count: int) -> list[Any]:
    """Return points of `inner` that may be deep inside `outer`: vertices, centroids, and points on entering edges."""
    shared_bounds = intersect_bounds(inner.bounds, outer.bounds)
    points = [inner.bvh.find_nearest(((shared_bounds[0] + shared_bounds[1]) / 2).tolist())[0]]
    points += sample_points_in_bounds(inner.mesh.vertices, shared_bounds, sample_count).tolist()
    if sample_count > QUICK_DEPTH_SAMPLES:
        centroids = inner.get_triangles(subsample(inner.find_triangles_near(shared_bounds, 0), sample_count)).mean(1)
        points += sample_points_in_bounds(inner.shell_sample_points, shared_bounds, sample_count).tolist()
        points += sample_points_in_bounds(centroids, shared_bounds, sample_count).tolist()
    i, j = subsample(triangle_pairs, 16 * sample_count).T
    edges = intersect_edges_with_triangles(inner.get_triangles(i), outer.get_triangles(j), outer.get_planes(j))
    deepest, others = np.split((-edges.depths).argsort(), [sample_count // 4])
    selected = np.concatenate([deepest, subsample(others, sample_count)])
    entry_points = map(mathutils.Vector, edges.points[selected].tolist())
    for entry_point, endpoint in zip(entry_points, edges.endpoints[selected].tolist()):
        edge = mathutils.Vector(endpoint) - entry_point
        exit_point = outer.bvh.ray_cast(entry_point + edge.normalized() * outer.tolerance, edge, edge.length)[0]
        if exit_point is None:
            points += [entry_point + edge / 2, endpoint]
        else:
            points.append((entry_point + exit_point) / 2)
    return points


def refine_penetration(inner: Surface, outer: Surface, start: Penetration) -> Penetration:
    """Return a deeper point of `inner` near `start`, by hill climbing with a step that shrinks after each failure."""
    point = mathutils.Vector(start.point.tolist())
    depth = start.depth
    step = min(inner.diagonal, outer.diagonal) / 8
    for _ in range(40):
        if step < max(depth / 30, inner.tolerance / 4):
            break
        closest_point = outer.bvh.find_nearest(point)[0]
        normal = inner.bvh.find_nearest(point)[1]
        tangent = normal.orthogonal().normalized()
        bitangent = normal.cross(tangent)
        directions = ((point - closest_point).normalized(), tangent, -tangent, bitangent, -bitangent)
        candidates = [inner.bvh.find_nearest(point + direction * step)[0] for direction in directions]
        depths = [outer.compute_signed_distance(candidate) for candidate in candidates]
        deepest = candidates[depths.index(max(depths))]
        if max(depths) > depth + inner.tolerance / 100 and outer.contains_point(deepest):
            point = deepest
            depth = max(depths)
        else:
            step /= 3
    return Penetration(depth, np.array(point, "f8"))


def find_deepest_points(inner: Surface, outer: Surface, points: Sequence[Any], max_count: int) -> list[Penetration]:
    """Return the deepest `max_count` of `points` that ray casts confirm to be inside `outer`."""
    depths = list(map(outer.compute_signed_distance, points))
    confirmed = (
        Penetration(depths[index], np.array(points[index], "f8"))
        for index in heapq.nlargest(12, range(len(points)), depths.__getitem__)
        if depths[index] > inner.tolerance / 10 and outer.contains_point(points[index])
    )
    return list(itertools.islice(confirmed, max_count))


def list_inner_outer_pairs(a: Surface, b: Surface, triangle_pairs: Array) -> list[tuple[Surface, Surface, Array]]:
    """Return (inner, outer, triangle pairs in that order) for each ordering of `a` and `b` whose outer is a solid."""
    orderings = (a, b, triangle_pairs), (b, a, triangle_pairs[:, ::-1])
    return [(inner, outer, pairs) for inner, outer, pairs in orderings if outer.is_solid]


def select_deepest_exact(candidates: Iterable[tuple[Penetration, Surface]]) -> Penetration | None:
    """Return the deepest of `candidates`, each paired with its enclosing solid, with its depth recomputed exactly."""
    deepest = None
    for (depth, point), outer in sorted(candidates, key=lambda candidate: -candidate[0].depth):
        if not deepest or depth > 1.01 * deepest.depth:
            exact = Penetration(outer.compute_distance(point, depth), point)
            if not deepest or exact.depth > deepest.depth:
                deepest = exact
    return deepest


def estimate_penetration(a: Surface, b: Surface, triangle_pairs: Array) -> Penetration | None:
    """Return the deepest of a few sampled points of either surface inside the other solid, if there is one."""
    candidates = []
    for inner, outer, pairs in list_inner_outer_pairs(a, b, triangle_pairs):
        points = sample_penetration_points(inner, outer, pairs, QUICK_DEPTH_SAMPLES)
        candidates += [(penetration, outer) for penetration in find_deepest_points(inner, outer, points, 1)]
    return select_deepest_exact(candidates)


def find_max_penetration(a: Surface, b: Surface, triangle_pairs: Array) -> Penetration | None:
    """Return the deepest point of either surface inside the other solid, by sampling and then hill climbing.

    The result is an actual surface point, so its depth is never an overestimate.
    """
    orderings = list_inner_outer_pairs(a, b, triangle_pairs)
    samples_by_ordering = [
        find_deepest_points(inner, outer, sample_penetration_points(inner, outer, pairs, FULL_DEPTH_SAMPLES), 2)
        for inner, outer, pairs in orderings
    ]
    deep_points = [sample.point.tolist() for samples in samples_by_ordering for sample in samples]
    seeds = []
    for (inner, outer, _), samples in zip(orderings, samples_by_ordering):
        projected_points = [inner.bvh.find_nearest(point)[0] for point in deep_points]
        seeds += [(seed, inner, outer) for seed in samples + find_deepest_points(inner, outer, projected_points, 1)]
    seeds.sort(key=lambda entry: -entry[0].depth)
    maxima: list[tuple[Penetration, Surface]] = []
    for seed, inner, outer in seeds[:4]:
        if all(seed.depth > maximum.depth / 2 for maximum, _ in maxima):
            maxima.append((refine_penetration(inner, outer, seed), outer))
    return select_deepest_exact(maxima)


class Collision(NamedTuple):
    relation_type: Literal["intersects", "inside"]
    depth: float | None  # None between two open surfaces, which have no interior
    point: Array


def detect_collision(
    small: Surface, large: Surface, triangle_pairs: Array, get_max_penetration: Callable[[], Penetration | None]
) -> Collision | None:
    """Return the collision of two surfaces, or None if they at most touch.

    Its depth is only sufficient to prove the collision: `get_max_penetration` may find a greater one.
    """
    if not len(triangle_pairs) and not has_shell_inside(small, large) and not has_shell_inside(large, small):
        return detect_coincident_solids(small, large)
    penetration = estimate_penetration(small, large, triangle_pairs)
    if not penetration or penetration.depth <= small.tolerance:
        penetration = get_max_penetration()
    if penetration and penetration.depth > small.tolerance:
        return Collision("inside" if is_surface_inside(small, large, triangle_pairs) else "intersects", *penetration)
    if small.is_solid and large.is_solid:
        return detect_coincident_solids(small, large)
    if not has_intersection_after_offset(small, large, triangle_pairs):
        return None
    if penetration:
        return Collision("intersects", *penetration)
    return Collision("intersects", None, find_intersection_point(small, large, triangle_pairs))


def is_surface_inside(small: Surface, large: Surface, triangle_pairs: Array) -> bool:
    """Return True if all of `small` is inside the solid `large`, which it may touch from within."""
    if not large.is_solid or ((small.bounds - large.bounds) * [[-1], [1]] > large.tolerance).any():
        return False
    if not len(triangle_pairs):
        return all(map(large.contains_point, subsample(small.shell_sample_points, 32).tolist()))
    if has_transversal_intersection(small, large, triangle_pairs):
        return False
    if small.build_offset_bvh(2, triangle_pairs[:, 0]).overlap(large.bvh):
        return False
    return all(map(large.contains_point, subsample(small.offset_vertices_inward(2), 16).tolist()))


def has_intersection_after_offset(small: Surface, large: Surface, triangle_pairs: Array) -> bool:
    """Return True if `small` and `large` still intersect after offsetting along their normals.

    An open surface has no interior, so it is offset in both directions.
    """
    if not len(triangle_pairs):
        return False
    if has_transversal_intersection(small, large, triangle_pairs):
        return True
    i, j = triangle_pairs.T
    region = merge_finite_bounds(intersect_bounds(small.triangle_bounds[i], large.triangle_bounds[j]))

    @functools.cache
    def get_offset_bvh(surface: Surface, tolerance_multiple: int) -> Rna:
        return surface.build_offset_bvh(tolerance_multiple, surface.find_triangles_near(region, 4 * surface.tolerance))

    small_offsets = (2,) if small.is_solid else (2, -2)
    large_offsets = (1,) if large.is_solid else (1, -1)
    return all(
        get_offset_bvh(small, small_offset).overlap(get_offset_bvh(large, large_offset))
        for small_offset, large_offset in itertools.product(small_offsets, large_offsets)
    )


def has_transversal_intersection(a: Surface, b: Surface, triangle_pairs: Array) -> bool:
    segments = compute_intersection_segments(a, b, subsample(triangle_pairs, 200))
    return bool(segments.margins.max() > 8 * max(a.tolerance, b.tolerance))


def detect_coincident_solids(a: Surface, b: Surface) -> Collision | None:
    """Return a collision if `a` and `b` coincide, in which case no surface point of either is inside the other."""
    if not (a.is_solid and b.is_solid) or abs(a.bounds - b.bounds).max() > a.tolerance:
        return None
    for point in subsample(a.offset_vertices_inward(4), 8).tolist():
        if b.contains_point(point):
            return Collision("intersects", 0.0, np.array(point))
    return None


class CoplanarOverlap(NamedTuple):
    area: float
    point: Array


def find_coplanar_candidates(a: Surface, b: Surface) -> tuple[Array, Array]:
    """Return the indices of each surface's triangles that may be coplanar with a nearby triangle of the other.

    Each plane is reduced to its distance from one probe point, so a binary search finds matches. Most pairs have none.
    """
    indices_a = a.find_triangles_near(b.bounds, a.tolerance)
    indices_b = b.find_triangles_near(a.bounds, a.tolerance) if len(indices_a) else indices_a
    if not len(indices_b):
        return indices_a, indices_b
    low, high = intersect_bounds(a.bounds, b.bounds)
    probe_point = (low + high) / 2 + math.dist(low, high) * np.array([0.31, 0.57, 0.76])
    keys_a = a.get_planes(indices_a) @ np.append(probe_point, -1)
    keys_b = b.get_planes(indices_b) @ np.append(probe_point, -1)

    def match_keys(keys: Array, others: Array) -> Array:
        others = np.sort(others)
        return np.asarray(others.searchsorted(keys + 2 * a.tolerance) > others.searchsorted(keys - 2 * a.tolerance))

    has_match = match_keys(keys_a, keys_b)
    if not has_match.any():
        return indices_a[:0], indices_b[:0]
    return indices_a[has_match], indices_b[match_keys(keys_b, keys_a[has_match])]


def find_coplanar_overlap(a: Surface, b: Surface, check_cancelled: CancelCheck) -> CoplanarOverlap | None:
    """Return the total area in which coplanar faces with the same orientation overlap, and a point in that area."""
    if a.is_solid and b.is_solid and compute_bounds_overlap(a.bounds, b.bounds) <= a.tolerance / 10:
        return None  # any faces in contact have opposite normals
    tolerance = max(a.tolerance / 10, 2e-7 * abs(a.bounds).max())
    indices_a, indices_b = find_coplanar_candidates(a, b)
    if not len(indices_a) or not len(indices_b):
        return None
    total_area = 0.0
    largest = CoplanarOverlap(0.0, a.bounds[0])
    for i, j in iterate_candidate_pairs(a, indices_a, b, indices_b, lambda: tolerance):
        check_cancelled()
        planes = b.get_planes(j)
        plane_distances = abs(compute_plane_distances(a.get_triangles(i), planes)).max(1)
        is_coplanar = (dot(a.get_planes(i)[:, :3], planes[:, :3]) > 0.9999) & (plane_distances < tolerance)
        if is_coplanar.any():
            corners_a, corners_b = a.get_triangles(i[is_coplanar]), b.get_triangles(j[is_coplanar])
            areas, centroids = compute_overlap_areas(corners_a, corners_b, planes[is_coplanar, :3])
            total_area += areas.clip(0).sum()
            index = areas.argmax()
            if areas[index] > largest.area:
                largest = CoplanarOverlap(areas[index], centroids[index] + corners_b[index, 0])
    shared_diagonal = float(compute_norm(np.ptp(intersect_bounds(a.bounds, b.bounds), axis=0)))
    sliver_area = 2 * a.tolerance * shared_diagonal  # the overlap of faces that only abut
    return CoplanarOverlap(float(total_area), largest.point) if total_area > max(sliver_area, a.tolerance**2) else None


# ---------------------------------------- Mesh defects ----------------------------------------
# The defects of one mesh, in local space, so that all of its instances share the result. Boundary edges that coincide
# within float32 precision are a seam, as in any glTF or STL file, and are welded before anything is counted.

MAX_SELF_CHECK_TRIANGLES = 1_000_000
DEFECT_OPEN_EDGES = "open edges"
DEFECT_NON_MANIFOLD = "non-manifold edges"
DEFECT_FLIPPED_NORMALS = "edges between flipped normals"
DEFECT_SELF_INTERSECTION = "self-intersecting faces"


def label_connected_components(node_count: int, edges: Array) -> Array:
    """Return the lowest node index in each node's component, by a vectorized union-find over `edges` (n, 2)."""
    roots = np.arange(node_count)
    starts, ends = edges.T
    while len(starts):
        np.minimum.at(roots, np.maximum(starts, ends), np.minimum(starts, ends))
        while (roots != (compressed := roots[roots])).any():
            roots = compressed
        is_unmerged = roots[starts] != roots[ends]
        starts, ends = roots[starts[is_unmerged]], roots[ends[is_unmerged]]
    return roots


def weld_seam_vertices(vertices: Array, boundary_edges: Array) -> Array:
    """Return the index of each vertex's representative, which coincident vertices of `boundary_edges` (n, 2) share.

    Exporters leave rounding noise, such as 1e-17 for 0. On each axis, sorted values within that noise get one rank.
    """
    representatives = np.arange(len(vertices))
    boundary_indices = np.flatnonzero(np.bincount(boundary_edges.ravel(), minlength=len(vertices)))
    if not len(boundary_indices):
        return representatives
    boundary_points = take_rows(vertices, boundary_indices)
    sampled_edges = take_rows(vertices, subsample(boundary_edges, 256))
    median_length = float(np.median(compute_norm(sampled_edges[:, 0] - sampled_edges[:, 1])))
    tolerance = min(2e-7 * abs(boundary_points).max(), 1e-3 * median_length)
    position_keys = np.zeros(len(boundary_indices), int)
    for axis, values in enumerate(boundary_points.T):
        order = values.argsort()
        if axis == 2 and len(boundary_indices) > 2**20:  # three ranks would overflow one integer
            position_keys = np.unique(position_keys, return_inverse=True)[1]
        position_keys *= len(boundary_indices)
        position_keys[order[1:]] += (np.diff(values[order]) > tolerance).cumsum()
    order = position_keys.argsort()
    is_first = np.diff(position_keys[order], prepend=-1) > 0
    representatives[boundary_indices[order]] = boundary_indices[order[is_first]][is_first.cumsum() - 1]
    return representatives


class MeshDefect(NamedTuple):
    element_count: int
    locations: Array  # (n, 3), of at most three of the elements


class MeshTopology:
    """The defects, shells, volume and area of one mesh, after welding its seams."""

    def __init__(self, mesh: MeshData) -> None:
        self.defects: dict[str, MeshDefect] = {}
        face_counts = np.bincount(mesh.corner_edges, minlength=len(mesh.edges))  # of each edge
        points = np.asfortranarray(mesh.points, "f8")
        representatives = weld_seam_vertices(points, mesh.edges.compress(face_counts == 1, axis=0))
        is_representative = representatives == np.arange(len(points))
        welded_indices = (is_representative.cumsum() - 1)[representatives]
        edges = welded_indices[mesh.edges]
        self.vertices = take_rows(points, np.flatnonzero(is_representative))
        self.triangles = welded_indices[mesh.triangles]
        triangle_volumes, has_only_cracks = self.compute_area_and_volume()
        open_vertices = self.record_edge_defects(mesh, edges, face_counts)
        self.record_degenerate_elements(mesh, edges)
        roots = label_connected_components(len(self.vertices), edges.compress(face_counts > 0, axis=0))
        triangle_roots = roots[self.triangles[:, 0]]
        shell_roots = np.flatnonzero(np.bincount(triangle_roots))
        self.shell_ids = shell_roots.searchsorted(triangle_roots)  # of each triangle
        self.shell_volumes = np.bincount(self.shell_ids, triangle_volumes)
        self.shell_is_closed = np.bincount(roots[open_vertices], minlength=len(roots))[shell_roots] == 0
        self.is_manifold = not self.defects.keys() & {DEFECT_OPEN_EDGES, DEFECT_NON_MANIFOLD}
        self.is_closed = bool(self.shell_is_closed.all())
        self.has_interior = self.is_closed or has_only_cracks
        self.orient_shells_outward()

    def compute_area_and_volume(self) -> tuple[Array, bool]:
        """Set the areas. Return each triangle's signed volume, and whether all openings are cracks, as in CAD exports.

        Over a closed surface the area vectors sum to zero, and the divergence theorem gives the same volume along each
        axis. A crack has negligible area, so it changes neither.
        """
        self.area_vectors = np.empty((len(self.triangles), 3), order="F")
        triangle_volumes = np.empty(len(self.triangles))
        moments = np.zeros((3, 3))
        for start in range(0, len(self.triangles), POINT_CHUNK_SIZE):
            chunk = slice(start, start + POINT_CHUNK_SIZE)
            corners = take_rows(self.vertices, self.triangles[chunk]) - self.vertices[0]
            area_vectors = compute_area_vectors(corners)
            self.area_vectors[chunk] = area_vectors
            centroids = corners.mean(1)
            triangle_volumes[chunk] = dot(area_vectors, centroids) / 3
            moments += np.einsum("ni,nj->ij", centroids, area_vectors)
        self.area = float(compute_norm(self.area_vectors).sum())
        volume = triangle_volumes.sum()
        is_isotropic = abs(moments - volume * np.eye(3)).max() < 0.01 * volume
        return triangle_volumes, bool(is_isotropic and compute_norm(self.area_vectors.sum(0)) < 0.002 * self.area)

    def record_defect(self, name: str, elements: Array, is_defective: Array) -> None:
        """Record the defective `elements`, which are the vertex indices (n, 1 to 3) of vertices, edges or triangles."""
        indices = is_defective.nonzero()[0]
        if len(indices):
            self.defects[name] = MeshDefect(len(indices), self.vertices[elements[subsample(indices, 3)]].mean(1))

    def record_edge_defects(self, mesh: MeshData, edges: Array, face_counts: Array) -> Array:
        """Record the defects of the welded `edges`. Return the vertices of those at which no volume is enclosed."""
        is_forward = mesh.corner_vertices == mesh.edges[:, 0][mesh.corner_edges]
        forward_counts = np.bincount(mesh.corner_edges, is_forward, len(face_counts))
        self.record_defect("loose edges", edges, face_counts == 0)
        if len(self.vertices) < len(mesh.points):  # edges that were welded together count as one
            starts, ends = edges.T
            valid = np.flatnonzero((starts != ends) & (face_counts > 0))
            forward_counts = np.where(starts < ends, forward_counts, face_counts - forward_counts)[valid]
            edge_keys = reduce_minimum(starts, ends) << 32 | reduce_maximum(starts, ends)
            unique_keys, merged_indices = np.unique(edge_keys[valid], return_inverse=True)
            edges = np.column_stack([unique_keys >> 32, unique_keys & 0xFFFFFFFF])
            forward_counts = np.bincount(merged_indices, forward_counts)
            face_counts = np.bincount(merged_indices, face_counts[valid])
        self.record_defect(DEFECT_NON_MANIFOLD, edges, face_counts > 2)
        self.record_defect(DEFECT_FLIPPED_NORMALS, edges, (face_counts == 2) & (forward_counts != 1))
        self.record_defect(DEFECT_OPEN_EDGES, edges, face_counts == 1)
        return edges.compress(2 * forward_counts != face_counts, axis=0).ravel()

    def record_degenerate_elements(self, mesh: MeshData, edges: Array) -> None:
        face_areas = np.bincount(mesh.triangle_faces, compute_norm(self.area_vectors))
        is_first_of_face = np.diff(mesh.triangle_faces, prepend=-1) > 0
        has_zero_area = (face_areas <= 1e-14 * self.area)[mesh.triangle_faces]
        self.record_defect("zero-area faces", self.triangles, is_first_of_face & has_zero_area)
        is_loose = np.bincount(edges.ravel(), minlength=len(self.vertices)) == 0
        self.record_defect("loose vertices", np.arange(len(self.vertices))[:, None], is_loose)

    @functools.cached_property
    def shell_bounds(self) -> Array:
        return compute_group_bounds(compute_triangle_bounds(take_rows(self.vertices, self.triangles)), self.shell_ids)

    def find_enclosing_shells(self, shell: int) -> Array:
        """Return the indices of the larger closed shells whose bounds contain those of `shell`."""
        low, high = self.shell_bounds.transpose(1, 0, 2)
        is_larger = abs(self.shell_volumes) > abs(self.shell_volumes[shell])
        is_enclosing = (low <= low[shell]).all(1) & (high >= high[shell]).all(1)
        return np.flatnonzero(is_enclosing & is_larger & self.shell_is_closed)

    def orient_shells_outward(self) -> None:
        """Flip each closed shell with inward normals, unless it is a cavity in a larger shell, and set the volume."""
        self.cavities: dict[int, int] = {}  # the enclosing shell of each cavity
        signs = np.ones(len(self.shell_volumes))
        for shell in np.flatnonzero((self.shell_volumes < -1e-9 * self.area**1.5) & self.shell_is_closed).tolist():
            enclosing = self.find_enclosing_shells(shell)
            if len(enclosing):
                self.cavities[shell] = int(enclosing[0])
            else:
                signs[shell] = -1
        if (signs < 0).any():
            for shell in np.flatnonzero(self.shell_volumes > 0).tolist():
                enclosing = self.find_enclosing_shells(shell)
                if len(enclosing) == 1 and signs[enclosing[0]] < 0:  # the cavity of a solid that is entirely inverted
                    signs[shell] = -1
                    self.cavities[shell] = int(enclosing[0])
            centers = self.shell_bounds[signs < 0].mean(1)
            self.defects["inside-out parts (flipped normals)"] = MeshDefect(len(centers), subsample(centers, 3))
            self.triangles = np.where(signs[self.shell_ids, None] < 0, self.triangles[:, ::-1], self.triangles)
        self.volume = float((self.shell_volumes * signs).sum())

    @functools.cached_property
    def outer_shell_ids(self) -> Array:
        """The consecutive id of each shell after merging every cavity with its enclosing shell."""
        if not self.cavities:
            return np.arange(len(self.shell_volumes))
        roots = label_connected_components(len(self.shell_volumes), np.array(list(self.cavities.items())))
        return np.unique(roots, return_inverse=True)[1]

    def find_self_intersections(self, surface: Surface) -> MeshDefect | None:
        """Return the faces that intersect other faces, or else the shells that are enclosed in other shells.

        `surface` is one instance of this mesh, so that the world-space tolerance applies. The locations are on it.
        """
        if len(self.triangles) > MAX_SELF_CHECK_TRIANGLES:
            return None
        pairs, locations = self.find_transversal_intersections(surface)
        if not len(pairs) and self.has_overlapping_shell_bounds():
            pairs = self.find_flush_intersections(surface)
            if not len(pairs):
                return self.find_enclosed_shells(surface)
            locations = find_intersection_point(surface, surface, pairs)[None]
        return MeshDefect(int(np.count_nonzero(np.bincount(pairs.ravel()))), locations) if len(pairs) else None

    def find_transversal_intersections(self, surface: Surface) -> tuple[Array, Array]:
        """Return the triangle pairs that share no vertex and cross by more than the tolerance, and up to 3 points."""
        pairs = find_intersecting_triangles(surface.bvh, surface.bvh)
        if not len(pairs):
            return pairs, np.empty((0, 3))
        triangles_a, triangles_b = (take_rows(self.triangles, indices) for indices in pairs.T)
        pairs = pairs[~(triangles_a[:, :, None] == triangles_b[:, None]).any((1, 2))]
        midpoints, margins = compute_intersection_segments(surface, surface, pairs)
        transversal = np.flatnonzero(margins > surface.tolerance)
        return pairs[transversal], midpoints[subsample(transversal[(-margins[transversal]).argsort()], 3)]

    def has_overlapping_shell_bounds(self) -> bool:
        if self.shell_is_closed.sum() < 2:
            return False
        bounds = self.shell_bounds[self.shell_is_closed]
        return bool(find_overlapping_bounds(bounds, -1e-6 * (bounds[:, 1] - bounds[:, 0]).min(1)))

    def find_flush_intersections(self, surface: Surface) -> Array:
        """Return the triangle pairs of different closed shells that intersect after shrinking every shell.

        Each shrinks by a different amount, so shells that only touch are separated and no faces remain coplanar.
        """
        shrink_factors = np.zeros((len(self.vertices), 1))
        shrink_factors[self.triangles] = (1 + self.shell_ids * 0.618 % 1)[:, None, None]
        vertices = surface.mesh.vertices
        shrunk_vertices = vertices + (surface.offset_vertices_inward(1) - vertices) * shrink_factors
        bvh = build_bvh(surface.mesh._replace(vertices=shrunk_vertices))
        pairs = find_intersecting_triangles(bvh, bvh)
        shell_a, shell_b = self.shell_ids[pairs].T
        return np.asarray(pairs[self.shell_is_closed[shell_a] & self.shell_is_closed[shell_b] & (shell_a != shell_b)])

    def find_enclosed_shells(self, surface: Surface) -> MeshDefect | None:
        locations = []
        for shell in range(min(len(self.shell_volumes), 200)):
            if shell not in self.cavities and self.is_closed and len(self.find_enclosing_shells(shell)):
                triangle_indices = np.flatnonzero(self.shell_ids == shell)
                largest = triangle_indices[compute_norm(self.area_vectors[triangle_indices]).argmax()]
                centroid = surface.triangle_vertices[largest].mean(0)
                interior_point = centroid - 4 * surface.tolerance * surface.planes[largest, :3]
                if surface.contains_point(interior_point.tolist(), min_winding=2):
                    locations.append(interior_point)
        return MeshDefect(len(locations), np.array(locations[:3])) if locations else None

    def is_planar(self) -> bool:
        """Return True for a flat mesh, such as a floor or an image plane, whose open edges are intentional."""
        return bool(compute_norm(self.area_vectors.sum(0)) > 0.9999 * self.area)

    def compute_world_area(self, matrices: Array) -> float:
        """Return the total area of instances with the linear `matrices` (n, 3, 3).

        A uniform scale multiplies the area by its square. Otherwise the cofactor matrix transforms the area vectors.
        """
        gram = matrices.transpose(0, 2, 1) @ matrices
        is_uniform = abs(gram - gram[:, :1, :1] * np.eye(3)).max((1, 2)) <= 1e-6 * gram[:, 0, 0]
        cofactors = (cross(matrix.T[[1, 2, 0]], matrix.T[[2, 0, 1]]) for matrix in matrices[~is_uniform])
        non_uniform_area = sum(compute_norm(self.area_vectors @ cofactor).sum() for cofactor in cofactors)
        return float(self.area * gram[is_uniform, 0, 0].sum() + non_uniform_area)


def measure_min_wall_thickness(surface: Surface, check_cancelled: CancelCheck) -> Json:
    """Return the shortest ray that runs inward from a sampled face and exits through an opposing face, if any."""
    min_thickness = math.inf
    location = None
    triangle_indices = subsample(np.arange(len(surface.triangle_vertices)), 30_000)
    corners = surface.triangle_vertices[triangle_indices]
    origins = corners.mean(1, keepdims=True)
    if len(triangle_indices) < 8000:
        origins = np.concatenate([origins, 0.98 * corners + 0.02 * origins], axis=1)
    ray_offset = surface.tolerance / 10
    for index, (points, normal) in enumerate(zip(origins.tolist(), surface.planes[triangle_indices, :3].tolist())):
        if index % 2000 == 0:
            check_cancelled()
        inward = -mathutils.Vector(normal)
        for point in points:
            hit, exit_normal, _, distance = surface.bvh.ray_cast(mathutils.Vector(point) + inward * ray_offset, inward)
            if hit is not None and exit_normal.dot(inward) > 0.7 and distance + ray_offset < min_thickness:
                min_thickness = distance + ray_offset
                location = (np.array(hit) + point) / 2
    if location is None:
        return {}
    return {"thickness": round_significant(min_thickness, 4), "at": round_values(location)}


def compute_overhang_area(surface: Surface) -> float:
    """Return the area of the faces that overhang by more than 45 degrees and rest on neither the bed nor the part."""
    is_overhang = surface.planes[:, 2] < -math.sqrt(0.5) - 1e-4
    is_above_bed = surface.triangle_bounds[:, 1, 2] > surface.bounds[0, 2] + surface.tolerance
    corners = surface.triangle_vertices[is_overhang & is_above_bed]
    areas = compute_norm(compute_area_vectors(corners))
    is_supported = np.zeros(len(corners), bool)
    for index, centroid in enumerate(corners.mean(1).tolist()):
        contacts = surface.bvh.find_nearest_range(centroid, surface.tolerance)
        is_supported[index] = any(normal.z > 0.7 for _, normal, _, _ in contacts)
    return round_float32(areas[~is_supported].sum())


def compute_signed_uv_areas(uvs: Array) -> Array:
    """Return the areas (n,) of the triangles `uvs` (n, 3, 2), negative for mirrored ones."""
    u, v = uvs[:, 1] - uvs[:, 0], uvs[:, 2] - uvs[:, 0]
    return np.asarray((u[:, 0] * v[:, 1] - u[:, 1] * v[:, 0]) / 2)


def compute_uv_overlap_fraction(uvs: Array, check_cancelled: CancelCheck) -> float:
    """Return the fraction of the area of `uvs` (n, 3, 2) that overlaps other triangles, by rasterizing them."""
    resolution = 512
    corners = uvs.reshape(-1, 2, order="F")
    low, high = compute_point_bounds(corners)
    extent = np.maximum(high - low, 1e-9) * 1.003
    points = (corners - low) / extent + [0.00113, 0.00071]  # off the pixel grid, so no shared edge is counted twice
    triangles = np.arange(len(points)).reshape(3, -1).T
    coverage = np.zeros(resolution * resolution)
    size = resolution, resolution
    for pixels, _, _ in iterate_fragments(uv_to_clip_space(points), triangles, size, check_cancelled):
        coverage += np.bincount(pixels, minlength=len(coverage))
    return float(coverage[coverage > 1].sum() / max(coverage.sum(), 1))


def compute_uv_outside_fraction(uvs: Array) -> float:
    """Return the fraction of the area of `uvs` (n, 3, 2) that is outside the unit square."""
    signed_areas = compute_signed_uv_areas(uvs)
    is_outside = ((uvs < 0) | (uvs > 1)).any((1, 2))
    outside_area = abs(signed_areas[is_outside]).sum()
    if is_outside.any():
        corners = np.pad(uvs[is_outside], ((0, 0), (0, 0), (0, 1)))
        corners = np.where(signed_areas[is_outside, None, None] < 0, corners[:, ::-1], corners)
        normals = np.broadcast_to([0.0, 0, 1], (len(corners), 3))
        for half_square in ([[0, 0, 0], [1, 0, 0], [1, 1, 0]], [[0, 0, 0], [1, 1, 0], [0, 1, 0]]):
            inside_areas, _ = compute_overlap_areas(corners, np.broadcast_to(half_square, corners.shape), normals)
            outside_area -= inside_areas.sum()
    return float(max(outside_area, 0) / max(abs(signed_areas).sum(), 1e-30))


def compute_uv_stretch(corners: Array, uvs: Array) -> float:
    """Return the 95th percentile, by area, of the factor between a texel's longest or shortest side and the mean.

    `corners` is (n, 3, 3) and `uvs` is (n, 3, 2). The result is 1 for a uniform, undistorted layout.
    """
    areas = compute_norm(compute_area_vectors(corners))
    has_area = areas > 1e-12 * areas.sum()
    if not has_area.any():
        return 1.0
    # The product of the two principal scales is the ratio of the areas. The sum of their squares follows from the dot
    # products of two edges, in world space and in UV space.
    a, b = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]
    u, v = uvs[:, 1] - uvs[:, 0], uvs[:, 2] - uvs[:, 0]
    areas = areas[has_area]
    products = abs(compute_signed_uv_areas(uvs))[has_area] / areas
    squares = (dot(u, u) * dot(b, b) - 2 * dot(u, v) * dot(a, b) + dot(v, v) * dot(a, a))[has_area] / (2 * areas) ** 2
    sums, differences = (np.sqrt(np.maximum(squares + sign * 2 * products, 0)) for sign in (1, -1))
    max_scales, min_scales = (sums + differences) / 2, (sums - differences) / 2
    mean_scale = math.sqrt(np.average(products, weights=areas)) or 1.0
    stretch = np.maximum(max_scales / mean_scale, mean_scale / np.maximum(min_scales, 1e-3 * mean_scale))
    order = stretch.argsort()
    return round(float(stretch[order][areas[order].cumsum().searchsorted(0.95 * areas.sum())]), 2)


def build_uv_report(mesh: MeshData, matrix: Array, check_cancelled: CancelCheck) -> Json:
    assert mesh.uvs is not None
    uvs = np.nan_to_num(mesh.uvs).astype("f8", order="F")
    return {
        "overlap": round(compute_uv_overlap_fraction(uvs, check_cancelled), 3),
        "outside": round(compute_uv_outside_fraction(uvs), 3),
        "stretch": compute_uv_stretch(take_rows(transform_points(mesh.points, matrix[None]), mesh.triangles), uvs),
    }


def round_significant(value: float, digit_count: int) -> float:
    return float(f"{value:.{digit_count}g}")


def round_points(points: Array) -> Any:
    """Round `points` to four decimals (0.1 mm), which is enough to locate a finding."""
    return round_values(points, 4)


# ---------------------------------------- blender_check ----------------------------------------
# Each object is a part, and each shell of a part is an island. Collisions are found between parts, and support between
# islands. Results are cached under a hash of all their inputs, so no entry can become stale.

MAX_LISTED_FINDINGS = 20  # in each list of findings
MAX_NAMED_FINDINGS = 50  # pairs or objects, when the call names its objects
MAX_FLOATING_FINDINGS = 50
MAX_PAIRWISE_ASSEMBLIES = 8  # up to this many named objects, every pair is reported
MAX_ISLANDS = 300  # an object with more shells, such as foliage or text, is a single island


class GenerationalCache:
    """A cache that evicts the entries that were not used during the previous generation."""

    def __init__(self) -> None:
        self.current: dict[object, Any] = {}
        self.previous: dict[object, Any] = {}

    def get_or_compute(self, key: object, compute: Callable[[], ItemT]) -> ItemT:
        if key not in self.current:
            self.current[key] = self.previous[key] if key in self.previous else compute()
        result: ItemT = self.current[key]
        return result

    def advance_generation(self, keep_entries: bool = True) -> None:
        self.previous = self.current if keep_entries else {}
        self.current = {}


geometry_cache = GenerationalCache()


def hash_arrays(*arrays: Array) -> bytes:
    hasher = hashlib.sha1(usedforsecurity=False)
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).data)
        hasher.update(repr(array.shape).encode())
    return hasher.digest()


def build_oriented_mesh(instances: Sequence[tuple[MeshTopology, Array]]) -> ShellMesh:
    """Return all `instances` (topology, matrices) in world space, with the winding of mirrored ones reversed."""
    meshes = ((topology.vertices, topology.triangles, matrices) for topology, matrices in instances)
    vertices, triangles = concatenate_instances(meshes, 3)
    mirror_masks = []
    shell_ids = []
    shell_count = 0
    for topology, matrices in instances:
        mirror_masks.append((np.linalg.det(matrices) < 0).repeat(len(topology.triangles)))
        shells_per_instance = topology.outer_shell_ids.max() + 1
        offsets = shell_count + shells_per_instance * np.arange(len(matrices))
        shell_ids.append((topology.outer_shell_ids[topology.shell_ids] + offsets[:, None]).ravel())
        shell_count += shells_per_instance * len(matrices)
    mirrored = np.flatnonzero(np.concatenate(mirror_masks))
    triangles[mirrored] = triangles[mirrored, ::-1]
    return ShellMesh(np.asfortranarray(vertices), triangles, np.concatenate(shell_ids))


def build_surface(instances: Sequence[tuple[MeshTopology, Array]], bounds: Array) -> Surface:
    is_solid = all(topology.has_interior for topology, _ in instances)
    return Surface(bounds, is_solid, functools.partial(build_oriented_mesh, instances))


class MeshIsland(NamedTuple):
    cache_key: object
    surface: Surface
    part: CheckedPart


class CheckedPart:
    """One object in a check, with its lazily computed surface, islands and defects."""

    def __init__(
        self, obj: Object, geometry: EvaluatedGeometry, bounds: Array, hash_mesh: Callable[[MeshData], bytes]
    ) -> None:
        self.obj = obj
        self.name = obj.name_full
        self.geometry = geometry
        self.bounds = bounds
        self.instanced_meshes = [instanced for instanced in geometry.meshes if len(instanced.mesh.triangles)]
        self.mesh_hashes = tuple(hash_mesh(mesh) for mesh, _ in self.instanced_meshes)
        matrix_hash = hash_arrays(*(matrices for _, matrices in self.instanced_meshes))
        self.cache_key = self.mesh_hashes, matrix_hash, get_meters_per_unit()

    @functools.cached_property
    def instances(self) -> list[tuple[MeshTopology, Array]]:
        """The topology and the instance matrices of each mesh."""
        return [
            (geometry_cache.get_or_compute(mesh_hash, functools.partial(MeshTopology, mesh)), matrices)
            for mesh_hash, (mesh, matrices) in zip(self.mesh_hashes, self.instanced_meshes)
        ]

    @functools.cached_property
    def surface(self) -> Surface:
        # `instances` is read even on a cache hit, which keeps the topologies in the current generation.
        build = functools.partial(build_surface, self.instances, self.bounds)
        return geometry_cache.get_or_compute(self.cache_key, build)

    @functools.cached_property
    def islands(self) -> list[MeshIsland]:
        """One island for each shell, or a single island if there are more than MAX_ISLANDS."""
        shell_count = sum(len(topology.shell_volumes) * len(matrices) for topology, matrices in self.instances)
        if not 1 < shell_count <= MAX_ISLANDS:
            return [MeshIsland(self.cache_key, self.surface, self)]
        surfaces = geometry_cache.get_or_compute((self.cache_key, "islands"), self.build_shell_surfaces)
        return [MeshIsland((self.cache_key, index), surface, self) for index, surface in enumerate(surfaces)]

    def build_shell_surfaces(self) -> list[Surface]:
        mesh = self.surface.mesh
        bounds = compute_group_bounds(self.surface.triangle_bounds, mesh.shell_ids)
        triangles_by_shell = np.split(mesh.shell_ids.argsort(kind="stable"), np.bincount(mesh.shell_ids).cumsum()[:-1])
        is_closed: list[bool] = []
        for topology, matrices in self.instances:
            open_shell_counts = np.bincount(topology.outer_shell_ids, ~topology.shell_is_closed)
            is_closed += (open_shell_counts == 0).tolist() * len(matrices)
        mesh_builders = (functools.partial(mesh.extract_submesh, indices) for indices in triangles_by_shell)
        return list(map(Surface, bounds, is_closed, mesh_builders))

    def get_island_indices(self, triangle_indices: Array) -> Array:
        if len(self.islands) == 1:
            return np.zeros_like(triangle_indices)
        return np.asarray(self.surface.mesh.shell_ids[triangle_indices])

    def find_self_intersections(self, mesh_index: int) -> MeshDefect | None:
        """Return one mesh's self-intersections in local space. All of its instances at one scale share the result."""
        topology, matrices = self.instances[mesh_index]
        first_matrix = matrices[:1]

        def compute() -> MeshDefect | None:
            surface = self.surface
            if len(self.instances) > 1 or len(matrices) > 1:
                bounds = compute_transformed_bounds(topology.vertices[None], first_matrix)[0]
                surface = build_surface([(topology, first_matrix)], bounds)
            defect = topology.find_self_intersections(surface)
            if not defect:
                return None
            return defect._replace(locations=transform_points(defect.locations, np.linalg.pinv(first_matrix)))

        scales = tuple(f"{math.hypot(*axis):.2g}" for axis in matrices[0, :3, :3].T.tolist())
        tolerance_exponent = round(math.log2(self.surface.tolerance + 1e-30))
        return geometry_cache.get_or_compute((self.mesh_hashes[mesh_index], scales, tolerance_exponent), compute)

    @functools.cached_property
    def mesh_defects(self) -> list[dict[str, MeshDefect]]:
        """The defects of each mesh by name, in local space."""
        mesh_defects = []
        for index, (topology, _) in enumerate(self.instances):
            defects = dict(topology.defects)
            if self_intersections := self.find_self_intersections(index):
                defects[DEFECT_SELF_INTERSECTION] = self_intersections
            mesh_defects.append(defects)
        return mesh_defects

    def count_defects(self) -> int:
        return sum(defect.element_count for defects in self.mesh_defects for defect in defects.values())

    def collect_defects(self) -> dict[str, MeshDefect]:
        """Return the defects of all meshes, with world-space locations on the first instance that has each."""
        totals: dict[str, MeshDefect] = {}
        for defects, (_, matrices) in zip(self.mesh_defects, self.instanced_meshes):
            for name, defect in defects.items():
                count, locations = totals.get(name) or (0, transform_points(defect.locations, matrices[:1]))
                totals[name] = MeshDefect(count + defect.element_count, locations)
        return totals

    def find_transform_problems(self, is_detailed: bool, purpose: str | None) -> list[str]:
        linear = self.geometry.matrix[:3, :3]
        scales = compute_norm(linear.T)
        rounded_scales = [round_significant(scale, 4) for scale in scales]
        problems = []
        if np.linalg.det(linear) < 0:
            problems.append("negative scale")
        if is_detailed and scales.min() < 0.9999 * scales.max():
            problems.append(f"uneven scale {rounded_scales}")
        if purpose == "game" and abs(scales - 1).max() > 1e-4:
            problems.append(f"unapplied scale {rounded_scales}")
        if purpose == "game" and abs(normalize_vectors(linear.T).diagonal()).min() < 1 - 1e-6:
            problems.append("unapplied rotation")
        return problems

    def is_reportable(self) -> bool:
        """Return True if this part has a problem that is listed even when the call names no objects."""
        for (topology, _), defects in zip(self.instances, self.mesh_defects):
            if defects and not (list(defects) == [DEFECT_OPEN_EDGES] and topology.is_planar()):
                return True
        return not self.instanced_meshes or np.linalg.det(self.geometry.matrix[:3, :3]) < 0

    def build_report(self, is_detailed: bool, purpose: str | None, check_cancelled: CancelCheck) -> Json:
        defects = self.collect_defects()
        topologies = [topology for topology, _ in self.instances]
        problems = [f"{defect.element_count} {name}" for name, defect in defects.items()]
        if not topologies:
            problems.append("no faces: only loose points or edges")
        if is_detailed and any(len(topology.triangles) > MAX_SELF_CHECK_TRIANGLES for topology in topologies):
            problems.append("too many triangles to be searched for self-intersections")
        problems += self.find_transform_problems(is_detailed, purpose)
        linear_instances = [(topology, matrices[:, :3, :3]) for topology, matrices in self.instances]
        is_closed = bool(topologies) and all(topology.is_closed for topology in topologies)
        has_volume = is_closed and DEFECT_SELF_INTERSECTION not in defects
        volume = sum(abs(topology.volume * np.linalg.det(matrices)).sum() for topology, matrices in linear_instances)
        area = sum(topology.compute_world_area(matrices) for topology, matrices in linear_instances)
        location_count = 3 if is_detailed else 1
        report = omit_empty(
            volume=round_float32(volume) if has_volume else None,
            area=round_float32(area),
            triangles=self.geometry.count_triangles(),
            manifold=bool(topologies) and all(topology.is_manifold for topology in topologies),
            where={name: round_points(defect.locations[:location_count]) for name, defect in defects.items()},
        )
        if topologies and purpose == "print":
            report["watertight"] = report["manifold"] and is_closed
            if self.geometry.count_triangles() > MAX_TRIANGLES:
                problems.append("too many triangles for its walls and overhangs to be measured")
            else:
                report |= omit_empty(thinnest=measure_min_wall_thickness(self.surface, check_cancelled))
                report["overhang_area"] = compute_overhang_area(self.surface)
        if topologies and purpose == "game":
            mesh, matrices = max(self.instanced_meshes, key=lambda instanced: len(instanced.mesh.triangles))
            if mesh.uvs is None:
                problems.append("no UV map")
            elif len(mesh.triangles) > MAX_TRIANGLES:
                problems.append("too many triangles for its UVs to be measured")
            else:
                report["uv"] = build_uv_report(mesh, matrices[0], check_cancelled)
        return report | omit_empty(problems=problems)


class PartRelation(NamedTuple):
    """The spatial relation of part `a` to part `b`."""

    a: CheckedPart
    b: CheckedPart
    relation_type: Literal["intersects", "inside", "apart", "touches"]
    gap: float
    depth: float | None
    point: Array | None

    def get_sort_key(self) -> tuple[int, float]:
        """Return a key that sorts the most severe relation first."""
        if self.relation_type == "intersects" and self.depth is None:
            return 1, -compute_bounds_overlap(self.a.surface.bounds, self.b.surface.bounds)
        rank = {"intersects": 0, "inside": 2, "touches": 3, "apart": 4}[self.relation_type]
        return rank, self.gap if self.relation_type == "apart" else -(self.depth or 0)

    def to_json(self, name_a: str, name_b: str) -> Json:
        """Return the entry for `pairs`. `name_a` and `name_b` name the parts, or the assemblies that contain them."""
        fields: Json = {"a": name_a, "b": name_b, "relation": self.relation_type, "gap": round(self.gap, 6)}
        if self.depth is not None:
            fields["depth"] = round_significant(self.depth, 3)
        if self.point is not None:
            fields["at"] = round_points(self.point)
        if self.relation_type == "intersects" and self.depth is None:
            fields["box_overlap"] = round(compute_bounds_overlap(self.a.surface.bounds, self.b.surface.bounds), 6)
        if (name_a, name_b) != (self.a.name, self.b.name):
            fields["parts"] = [self.a.name, self.b.name]
        return fields


def sort_parts_by_size(a: CheckedPart, b: CheckedPart) -> list[CheckedPart]:
    return sorted((a, b), key=lambda part: (part.surface.diagonal, part.name))


def get_intersecting_triangles(small: CheckedPart, large: CheckedPart) -> Array | None:
    """Return the cached pairs of intersecting triangles, or None if the parts' bounds at most touch."""

    def compute() -> Array | None:
        if compute_bounds_overlap(small.surface.bounds, large.surface.bounds) <= small.surface.tolerance:
            return None
        return find_intersecting_triangles(small.surface.bvh, large.surface.bvh)

    return geometry_cache.get_or_compute((small.cache_key, large.cache_key, "triangle_pairs"), compute)


def get_part_penetration(small: CheckedPart, large: CheckedPart, triangle_pairs: Array) -> Penetration | None:
    compute = functools.partial(find_max_penetration, small.surface, large.surface, triangle_pairs)
    return geometry_cache.get_or_compute((small.cache_key, large.cache_key, "penetration"), compute)


def get_part_collision(a: CheckedPart, b: CheckedPart) -> PartRelation | None:
    small, large = sort_parts_by_size(a, b)
    triangle_pairs = get_intersecting_triangles(small, large)
    if triangle_pairs is None:
        return None
    get_max_penetration = functools.partial(get_part_penetration, small, large, triangle_pairs)
    compute = functools.partial(detect_collision, small.surface, large.surface, triangle_pairs, get_max_penetration)
    collision = geometry_cache.get_or_compute((small.cache_key, large.cache_key, "collision"), compute)
    if not collision:
        return None
    return PartRelation(small, large, collision.relation_type, 0.0, collision.depth, collision.point)


def refine_relation_depth(relation: PartRelation) -> PartRelation:
    triangle_pairs = get_intersecting_triangles(relation.a, relation.b)
    if not relation.depth or triangle_pairs is None:
        return relation
    penetration = get_part_penetration(relation.a, relation.b, triangle_pairs)
    if penetration and penetration.depth > relation.depth:
        return relation._replace(depth=penetration.depth, point=penetration.point)
    return relation


def find_collisions(
    pairs: Iterable[tuple[CheckedPart, CheckedPart]], listed_count: int, check_cancelled: CancelCheck
) -> list[PartRelation]:
    """Return the collisions among `pairs`, worst first. Only those near the first `listed_count` get a full search."""
    collisions = []
    for a, b in pairs:
        check_cancelled()
        if collision := get_part_collision(a, b):
            collisions.append(collision)
    collisions.sort(key=PartRelation.get_sort_key)
    for index, collision in enumerate(collisions[: listed_count + 5]):
        check_cancelled()
        collisions[index] = refine_relation_depth(collision)
    return sorted(collisions, key=PartRelation.get_sort_key)


def add_relation_gap(relation: PartRelation, check_cancelled: CancelCheck) -> PartRelation:
    """Return `relation` with the gap between the surfaces, if one part is inside the other."""
    if relation.relation_type != "inside":
        return relation
    compute = functools.partial(compute_surface_separation, relation.a.surface, relation.b.surface, check_cancelled)
    separation = geometry_cache.get_or_compute((relation.a.cache_key, relation.b.cache_key, "inner_gap"), compute)
    return relation._replace(gap=separation.distance)


def compute_part_separation(small: CheckedPart, large: CheckedPart, check_cancelled: CancelCheck) -> Separation:
    """Return the distance between two parts that do not collide."""
    triangle_pairs = get_intersecting_triangles(small, large)
    if triangle_pairs is None:
        triangle_pairs = find_intersecting_triangles(small.surface.bvh, large.surface.bvh)
    if len(triangle_pairs):  # they intersect by less than the tolerance
        return Separation(0.0, find_intersection_point(small.surface, large.surface, triangle_pairs))
    stop_distance = small.surface.tolerance / 2
    return compute_surface_separation(small.surface, large.surface, check_cancelled, stop_distance=stop_distance)


def compute_assembly_relation(
    parts_a: Sequence[CheckedPart], parts_b: Sequence[CheckedPart], check_cancelled: CancelCheck
) -> PartRelation:
    """Return the worst collision between `parts_a` and `parts_b`, or else their closest pair."""
    bounds_a, bounds_b = (np.array([part.bounds for part in parts]) for parts in (parts_a, parts_b))
    lower_bounds = compute_bounds_distance(bounds_a[:, None], bounds_b[None])
    overlapping_pairs = ((parts_a[i], parts_b[j]) for i, j in zip(*np.nonzero(lower_bounds == 0)))
    collisions = find_collisions(overlapping_pairs, 1, check_cancelled)
    if collisions:
        return add_relation_gap(collisions[0], check_cancelled)
    closest = None
    for i, j in zip(*np.unravel_index(lower_bounds.argsort(axis=None), lower_bounds.shape)):
        if closest and (lower_bounds[i, j] >= closest.gap or closest.relation_type == "touches"):
            break
        small, large = sort_parts_by_size(parts_a[i], parts_b[j])
        compute = functools.partial(compute_part_separation, small, large, check_cancelled)
        distance, midpoint = geometry_cache.get_or_compute((small.cache_key, large.cache_key, "separation"), compute)
        if closest and distance >= closest.gap:
            continue
        if distance <= small.surface.tolerance:
            closest = PartRelation(small, large, "touches", 0.0, None, midpoint)
        else:
            closest = PartRelation(small, large, "apart", distance, None, midpoint)
    assert closest
    return closest


def find_nearby_part_pairs(parts: Sequence[CheckedPart], targets: set[Object]) -> list[tuple[CheckedPart, CheckedPart]]:
    """Return the pairs of `parts` whose bounds are in contact and that include one of `targets`."""
    bounds = np.array([part.bounds for part in parts])
    pairs = find_overlapping_bounds(bounds, np.array(list(map(compute_contact_tolerance, bounds))))
    return [(parts[i], parts[j]) for i, j in pairs if parts[i].obj in targets or parts[j].obj in targets]


class FloatingCandidate(NamedTuple):
    group: list[int]
    lowest_island: int
    reaches_ground: bool


class ContactGraph:
    """Groups of islands in contact, as lists of island indices, and the search for groups that nothing supports.

    Groups are merged one pair at a time, unlike in `label_connected_components`, so that the contact test is skipped
    for islands that are already connected.
    """

    def __init__(
        self,
        parts: Iterable[CheckedPart],
        nearby_pairs: Iterable[tuple[CheckedPart, CheckedPart]],
        check_cancelled: CancelCheck,
    ) -> None:
        self.check_cancelled = check_cancelled
        self.islands: list[MeshIsland] = []
        self.island_offsets: dict[CheckedPart, int] = {}
        for part in parts:
            self.island_offsets[part] = len(self.islands)
            self.islands += part.islands
        self.island_bounds = np.array([island.surface.bounds for island in self.islands]).reshape(-1, 2, 3)
        self.group_by_island = [[index] for index in range(len(self.islands))]
        for a, b in nearby_pairs:
            self.merge_intersecting(*sort_parts_by_size(a, b))
        tolerances = np.array([island.surface.tolerance for island in self.islands])
        pairs = find_overlapping_bounds(self.island_bounds, tolerances)
        # The fast test leaves few pairs for the exact one.
        self.merge_touching(pairs, "fast_contact", has_contact_fast)
        self.merge_touching(pairs, "exact_contact", lambda a, b: has_contact_exact(a, b, check_cancelled))
        self.groups = [group for index, group in enumerate(self.group_by_island) if group[0] == index]

    def merge_groups(self, i: int, j: int) -> None:
        if self.group_by_island[i] is not self.group_by_island[j]:
            smaller, larger = sorted((self.group_by_island[i], self.group_by_island[j]), key=len)
            larger += smaller
            for index in smaller:
                self.group_by_island[index] = larger

    def merge_intersecting(self, small: CheckedPart, large: CheckedPart) -> None:
        triangle_pairs = get_intersecting_triangles(small, large)
        if triangle_pairs is None or not len(triangle_pairs):
            return

        def find_island_pairs() -> set[tuple[int, int]]:
            small_islands = small.get_island_indices(triangle_pairs[:, 0])
            large_islands = large.get_island_indices(triangle_pairs[:, 1])
            return set(zip(small_islands.tolist(), large_islands.tolist()))

        for i, j in geometry_cache.get_or_compute((small.cache_key, large.cache_key, "islands"), find_island_pairs):
            self.merge_groups(self.island_offsets[small] + i, self.island_offsets[large] + j)

    def merge_touching(
        self, pairs: Iterable[tuple[int, int]], cache_tag: str, has_contact: Callable[[Surface, Surface], bool]
    ) -> None:
        for i, j in pairs:
            if self.group_by_island[i] is not self.group_by_island[j]:
                self.check_cancelled()
                small, large = sorted((self.islands[i], self.islands[j]), key=lambda island: island.surface.diagonal)
                compute = functools.partial(has_contact, small.surface, large.surface)
                if geometry_cache.get_or_compute((small.cache_key, large.cache_key, cache_tag), compute):
                    self.merge_groups(i, j)

    def get_island_separation(self, i: int, j: int, max_distance: float, downward: bool) -> Separation:
        a, b = self.islands[i], self.islands[j]
        return geometry_cache.get_or_compute(
            (a.cache_key, b.cache_key, max_distance, downward),
            lambda: compute_surface_separation(a.surface, b.surface, self.check_cancelled, max_distance, downward),
        )

    def find_nearest_island(self, group: list[int], downward: bool) -> tuple[Separation, int | None]:
        """Return the separation and the index of the island nearest to `group`, or nearest below it."""
        closest = Separation(math.inf)
        nearest_island = None
        lower_bounds = compute_bounds_distance(self.compute_bounds(group), self.island_bounds, downward)
        lower_bounds[group] = np.inf
        for other in lower_bounds.argsort().tolist():
            if lower_bounds[other] >= closest.distance:
                break
            member_distances = compute_bounds_distance(self.island_bounds[group], self.island_bounds[other], downward)
            for lower_bound, member in sorted(zip(member_distances, group)):
                if lower_bound >= closest.distance:
                    break
                separation = self.get_island_separation(member, other, closest.distance, downward)
                if separation.distance < closest.distance:
                    closest = separation
                    nearest_island = other
        return closest, nearest_island

    def compute_bounds(self, group: list[int]) -> Array:
        return merge_finite_bounds(self.island_bounds[group])

    def has_candidates_below(self, group: list[int]) -> bool:
        distances = compute_bounds_distance(self.compute_bounds(group), self.island_bounds, downward=True)
        return int(np.isfinite(distances).sum()) > len(group)

    def compute_footprint_area(self, group: list[int]) -> float:
        return float(np.ptp(self.compute_bounds(group), axis=0)[:2].prod())

    def has_possible_support(self, group: list[int], bounds: Array, max_drop: float) -> bool:
        """Return True if something in `bounds` (n, 2, 3) could touch `group`, or be less than `max_drop` below it."""
        group_bounds = self.compute_bounds(group)
        is_touching = compute_bounds_distance(group_bounds, bounds) <= compute_contact_tolerance(group_bounds)
        is_below = compute_bounds_distance(group_bounds, bounds, downward=True) < max_drop
        return bool(is_touching.any() or is_below.any())

    def list_floating_candidates(self, targets: set[Object], ground_level: float) -> list[FloatingCandidate]:
        """Return the groups that include one of `targets` and are above the scene's lowest point, highest first."""
        bottoms = self.island_bounds[:, 0, 2]
        scene_bottom = bottoms.min(initial=np.inf)
        candidates = []
        for group in self.groups:
            lowest = min(group, key=bottoms.__getitem__)
            tolerance = self.islands[lowest].surface.tolerance
            if bottoms[lowest] > scene_bottom + tolerance and any(self.islands[i].part.obj in targets for i in group):
                candidates.append(FloatingCandidate(group, lowest, bottoms[lowest] <= ground_level + tolerance))
        return sorted(candidates, key=lambda candidate: -bottoms[candidate.lowest_island])

    def find_floating(
        self, targets: set[Object], unmeasured_bounds: Array, truncator: ResponseTruncator
    ) -> tuple[list[Json], list[Json]]:
        """Return the entries of unsupported single objects, and of unsupported groups, each by descending gap.

        The ground is the scene's lowest point, but not below z = 0. A group that could rest on something within
        `unmeasured_bounds` is not reported.
        """
        ground_level = max(self.island_bounds[:, 0, 2].min(initial=np.inf), 0)
        candidates = self.list_floating_candidates(targets, ground_level)
        entries: list[Json] = []
        for index, (group, lowest, reaches_ground) in enumerate(candidates):
            if self.has_possible_support(group, unmeasured_bounds, 0):
                continue
            if reaches_ground and not self.has_candidates_below(group):
                continue
            if len(entries) == MAX_FLOATING_FINDINGS:
                remaining_count = sum(not candidate.reaches_ground for candidate in candidates[index:])
                truncator.record_truncation("floating", len(entries), len(entries) + remaining_count)
                break
            separation, island_below = self.find_nearest_island(group, downward=True)
            if self.has_possible_support(group, unmeasured_bounds, separation.distance):
                continue
            if reaches_ground and (
                island_below is None
                or self.compute_footprint_area(self.group_by_island[island_below]) < self.compute_footprint_area(group)
            ):
                continue
            height = self.island_bounds[lowest, 0, 2] - ground_level
            entries.append(self.build_floating_entry(group, lowest, separation, island_below, height))
        entries.sort(key=lambda entry: -entry["gap"])
        single_entries = [entry for entry in entries if "holding" not in entry]
        return single_entries, [entry for entry in entries if "holding" in entry]

    def build_floating_entry(
        self, group: list[int], lowest_island: int, separation: Separation, island_below: int | None, height: float
    ) -> Json:
        part = self.islands[lowest_island].part
        neighbor: Json
        if island_below is None:
            separation, nearest = self.find_nearest_island(group, downward=False)
            assert nearest is not None
            neighbor = {"below": None, "nearest": self.islands[nearest].part.name, "above_ground": round(height, 6)}
        else:
            neighbor = {"below": self.islands[island_below].part.name}
        distance, midpoint = separation
        assert midpoint is not None
        entry = {"object": part.name, "gap": round(distance, 6), **neighbor, "at": round_points(midpoint)}
        if sum(self.islands[index].part is part for index in group) < len(part.islands):
            entry["loose_piece"] = round_points(self.compute_bounds(group))
        supported_names = sorted({self.islands[index].part.name for index in group} - {part.name})
        return entry | omit_empty(holding=supported_names[:10])


def filter_renderable(objects: Iterable[Object]) -> set[Object]:
    """Return the `objects` that are neither helpers, such as Boolean operands, nor disabled in renders."""
    layer_collections = [get_view_layer().layer_collection]
    for layer in layer_collections:
        layer_collections += [child for child in layer.children if not child.collection.hide_render]
    enabled = {obj for layer in layer_collections for obj in layer.collection.objects}
    return {obj for obj in objects if obj in enabled and not obj.hide_render and not is_helper_object(obj)}


class SceneCheck:
    """One check at one frame. `assemblies` maps each named object to its members, and is empty for the whole scene."""

    def __init__(
        self, geometries: GeometryByObject, assemblies: dict[Object, list[Object]], check_cancelled: CancelCheck
    ) -> None:
        self.check_cancelled = check_cancelled
        self.assemblies = assemblies
        self.max_pairs = MAX_NAMED_FINDINGS if assemblies else MAX_LISTED_FINDINGS
        included = filter_renderable(geometries) | assemblies.keys()
        geometries = {obj: geometry for obj, geometry in geometries.items() if obj in included and geometry.meshes}
        hash_mesh = functools.cache(
            lambda mesh: hash_arrays(mesh.points, mesh.triangles, mesh.edges, mesh.corner_vertices)
        )
        is_mesh_finite = functools.cache(lambda mesh: np.isfinite(mesh.points).all())
        named_objects = {member for members in assemblies.values() for member in members}
        self.target_parts: list[CheckedPart] = []
        self.comparable_parts: list[CheckedPart] = []
        self.oversized_parts: list[CheckedPart] = []
        self.warnings: list[str] = []
        for (obj, geometry), bounds in zip(geometries.items(), compute_geometry_bounds(list(geometries.values()))):
            part = CheckedPart(obj, geometry, bounds, hash_mesh)
            is_placement_finite = np.isfinite(bounds).all() and np.isfinite(geometry.matrix).all()
            if not is_placement_finite or not all(is_mesh_finite(mesh) for mesh, _ in part.instanced_meshes):
                self.warnings.append(f"{part.name} has NaN or infinite coordinates.")
                continue
            if (obj in named_objects or not assemblies) and (part.instanced_meshes or obj.type == "MESH"):
                self.target_parts.append(part)
            if geometry.count_triangles() > MAX_TRIANGLES:
                self.oversized_parts.append(part)
                self.warnings.append(f"{part.name} has too many triangles to be compared with others.")
            elif part.instanced_meshes:
                self.comparable_parts.append(part)

    @functools.cached_property
    def nearby_pairs(self) -> list[tuple[CheckedPart, CheckedPart]]:
        return find_nearby_part_pairs(self.comparable_parts, {part.obj for part in self.target_parts})

    def compute_relations(self) -> dict[tuple[str, str], PartRelation]:
        """Return relations by name pair: all pairs of 2 to MAX_PAIRWISE_ASSEMBLIES assemblies, or else collisions."""
        part_by_object = {part.obj: part for part in self.comparable_parts}
        parts_by_name = {}
        for root, members in self.assemblies.items():
            if parts := [part_by_object[obj] for obj in members if obj in part_by_object]:
                parts_by_name[root.name_full] = parts
        if not 2 <= len(parts_by_name) <= MAX_PAIRWISE_ASSEMBLIES:
            collisions = find_collisions(self.nearby_pairs, self.max_pairs, self.check_cancelled)
            return {(relation.a.name, relation.b.name): relation for relation in collisions}
        oversized = {part.obj for part in self.oversized_parts}
        incomplete = {root.name_full for root, members in self.assemblies.items() if oversized.intersection(members)}
        relations = {}
        for names in itertools.combinations(parts_by_name, 2):
            # If one assembly contains the other, the shared parts belong to the smaller one.
            smaller, larger = sorted(names, key=lambda name: len(parts_by_name[name]))
            other_parts = [part for part in parts_by_name[larger] if part not in parts_by_name[smaller]]
            if not other_parts:
                continue
            relation = compute_assembly_relation(parts_by_name[smaller], other_parts, self.check_cancelled)
            if relation.relation_type in ("intersects", "inside") or incomplete.isdisjoint(names):
                ordered_names = (smaller, larger) if relation.a in parts_by_name[smaller] else (larger, smaller)
                relations[ordered_names] = relation
        return relations

    def find_coplanar_pairs(self) -> list[Json]:
        entries = []
        for pair in self.nearby_pairs:
            a, b = sort_parts_by_size(*pair)
            compute = functools.partial(find_coplanar_overlap, a.surface, b.surface, self.check_cancelled)
            overlap = geometry_cache.get_or_compute((a.cache_key, b.cache_key, "coplanar"), compute)
            if overlap:
                area = round_significant(overlap.area, 4)
                entries.append({"a": a.name, "b": b.name, "at": round_points(overlap.point), "area": area})
        return sorted(entries, key=lambda entry: -entry["area"])

    def build_object_reports(self, purpose: str | None, truncator: ResponseTruncator) -> Json:
        """Return reports by object name. Copies of one mesh at one scale share a report, unless few are named."""
        is_detailed = bool(self.assemblies or purpose)
        reports_each_part = purpose or (is_detailed and len(self.target_parts) <= 8)
        copies_by_key = defaultdict(list)
        for part in self.target_parts:
            if is_detailed or part.is_reportable():
                scales = tuple(round_significant(scale, 5) for scale in compute_norm(part.geometry.matrix[:3, :3].T))
                instance_counts = tuple(len(matrices) for _, matrices in part.instanced_meshes)
                is_mirrored = np.linalg.det(part.geometry.matrix) < 0
                name = part.name if reports_each_part else ""
                copies_by_key[part.mesh_hashes, instance_counts, scales, is_mirrored, name].append(part)
        worst_first = sorted(copies_by_key.values(), key=lambda copies: -copies[0].count_defects())
        reports = {}
        for copies in truncator.take_first(worst_first, MAX_NAMED_FINDINGS if is_detailed else 8, "objects"):
            report = copies[0].build_report(is_detailed, purpose, self.check_cancelled)
            if len(copies) > 1:
                report["copies"] = len(copies)
            reports[copies[0].name] = report
        return reports

    def build_result(self, purpose: str | None, truncator: ResponseTruncator) -> ToolResult:
        relations = sorted(self.compute_relations().items(), key=lambda entry: entry[1].get_sort_key())
        relations = truncator.take_first(relations, self.max_pairs, "pairs")
        contact_graph = ContactGraph(self.comparable_parts, self.nearby_pairs, self.check_cancelled)
        unmeasured_bounds = np.array([part.bounds for part in self.oversized_parts]).reshape(-1, 2, 3)
        targets = {part.obj for part in self.target_parts}
        floating, floating_groups = contact_graph.find_floating(targets, unmeasured_bounds, truncator)
        fields = omit_empty(
            checked=len(self.target_parts),
            pairs=[add_relation_gap(relation, self.check_cancelled).to_json(*names) for names, relation in relations],
            floating=floating,
            floating_groups=floating_groups,
            coplanar=truncator.take_first(self.find_coplanar_pairs(), MAX_LISTED_FINDINGS, "coplanar"),
            objects=self.build_object_reports(purpose, truncator),
            unit=get_length_unit(),
        )
        return ToolResult(fields, warnings=sorted(self.warnings))


def format_frame_ranges(frames: Iterable[int]) -> list[str]:
    groups = itertools.groupby(enumerate(sorted(frames)), key=lambda entry: entry[1] - entry[0])
    runs = [[frame for _, frame in group] for _, group in groups]
    return [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]


class RelationSample(NamedTuple):
    """The relation of one pair at one frame. The minimum sample is the worst one, and the earliest among equals."""

    sort_key: tuple[int, float]
    frame: int
    relation_type: str
    fields: Json


def check_frame_sequence(
    call: CallContext, assemblies: dict[Object, list[Object]], frames: Sequence[int]
) -> ToolResult:
    """Return each pair's worst relation over `frames`, with the frame ranges in which that relation holds."""
    samples_by_pair: dict[frozenset[str], list[RelationSample]] = defaultdict(list)
    named_objects = [member for members in assemblies.values() for member in members]
    hidden_objects = [obj for obj in named_objects if not obj.visible_get()]
    scene_objects = deduplicate(get_visible_objects() + hidden_objects) if hidden_objects else None
    is_pairwise = 2 <= len(assemblies) <= MAX_PAIRWISE_ASSEMBLIES
    with evaluate_scene_copy(frames[0], scene_objects) as depsgraph:
        for frame in frames:
            call.raise_if_cancelled()
            depsgraph.scene.frame_set(frame)
            objects = named_objects if is_pairwise else list_depsgraph_objects(depsgraph)
            geometries = GeometryReader(depsgraph, MeshDetail.FACES, call.raise_if_cancelled).read_objects(objects)
            scene_check = SceneCheck(geometries, assemblies, call.raise_if_cancelled)
            for names, relation in scene_check.compute_relations().items():
                relation_type = "intersects" if relation.relation_type == "inside" else relation.relation_type
                sample = RelationSample(relation.get_sort_key(), frame, relation_type, relation.to_json(*names))
                samples_by_pair[frozenset(names)].append(sample)
            geometry_cache.advance_generation()
    worst_first = sorted(samples_by_pair.values(), key=lambda samples: min(samples).sort_key)
    pairs = []
    for samples in call.truncator.take_first(worst_first, MAX_LISTED_FINDINGS, "pairs"):
        worst = min(samples)
        ranges = format_frame_ranges(sample.frame for sample in samples if sample.relation_type == worst.relation_type)
        pairs.append(worst.fields | {"frame": worst.frame, "frames": ranges})
    fields = omit_empty(checked=len(scene_check.target_parts), frames=len(frames), pairs=pairs, unit=get_length_unit())
    return ToolResult(fields, warnings=sorted(scene_check.warnings))


@tool(9, "Check geometry", truncation_hint="The worst findings come first. Name `objects` to get only their findings.")
def blender_check(
    call: CallContext,
    *,
    objects: ObjectPatterns = (),
    collections: CollectionPatterns = (),
    frame: OptionalFrame = None,
    frames: Annotated[Sequence[str], 'Frames to scan for collisions only, e.g. ["1-48"]'] = (),
    purpose: Annotated[Optional[Literal["print", "game"]], "Adds walls and overhangs, or UVs and transforms"] = None,
) -> ToolResult:
    """Verify geometry numerically. Call it with no arguments after building. Lists, worst first, with locations:
    `pairs` that intersect (by `depth`) or where a is inside b; `floating` objects, with the gap to the surface below;
    `coplanar` faces, which z-fight; and objects with mesh `problems`. Named objects get volume and area. Name 2 to 8
    objects or assemblies (an empty or rig) to get every pair's relation and exact surface gap."""
    assemblies = expand_assemblies(resolve_objects(objects, collections))
    if collections and not assemblies:
        raise ToolError(f"Nothing ran: `collections` must contain an object, but {quote_value(collections)} has none.")
    frame_numbers = parse_frame_ranges(frames, 10_000)
    for name, value in (("frame", frame), ("purpose", purpose)):
        if frame_numbers and value is not None:
            raise ToolError(
                f"Nothing ran: `{name}` must be omitted with `frames`, which scans for collisions only, "
                f"got {quote_value(value)}."
            )
    evaluated_frames: Sequence[float] = frame_numbers if frame is None else [frame]
    if needs_simulation(evaluated_frames):
        return run_in_simulation_worker(call, evaluated_frames)
    if frame_numbers:
        return check_frame_sequence(call, assemblies, frame_numbers)
    detail = MeshDetail.APPEARANCE if purpose == "game" else MeshDetail.FACES
    geometries = read_evaluated_geometry(call, None, frame, detail)
    hidden_members = [obj for obj in get_assembly_members(list(assemblies)) if obj not in geometries]
    geometries |= read_evaluated_geometry(call, hidden_members, frame, detail)
    try:
        return SceneCheck(geometries, assemblies, call.raise_if_cancelled).build_result(purpose, call.truncator)
    finally:
        triangle_count = sum(geometry.count_triangles() for geometry in geometries.values())
        geometry_cache.advance_generation(keep_entries=triangle_count <= 1_000_000)


# ======================================== Preview rendering ========================================
# blender_look: image operations, camera views, three renderers, and the annotations that are drawn over their output.
# It restores all that it changes in the scene. Blender writes intermediate images only into temporary directories.

# ---------------------------------------- Images ----------------------------------------
# An `image` is a uint8 array (height, width, 3), and `pixels` are display-space RGBA floats (height, width, 4) from 0
# to 1. Rows run from bottom to top, as in Blender.

BACKGROUND_GRAY = 40


def get_image_size(image: Array) -> ImageSize:
    return image.shape[1], image.shape[0]


def create_blank_image(size: ImageSize) -> Array:
    return np.full((size[1], size[0], 3), BACKGROUND_GRAY, "u1")


def draw_lines(image: Array, lines: Array, color: Sequence[int], depth_buffer: Array | None = None) -> None:
    """Draw clip-space `lines` (n, 2, 4) on `image`, except where `depth_buffer` is nearer."""
    for x, y, depths in rasterize_lines(lines, get_image_size(image)):
        is_visible = slice(None) if depth_buffer is None else depths <= depth_buffer[y, x] + 1e-4
        image[y[is_visible], x[is_visible]] = color


def linear_to_srgb(linear: Array) -> Array:
    linear = np.nan_to_num(linear).clip(0, 1)
    return np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def read_display_pixels(image_datablock: Rna) -> Array:
    width, height = image_datablock.size
    pixels = read_image_pixels(image_datablock).reshape(height, width, -1)
    if pixels.shape[2] < 4:
        pixels = np.dstack([np.broadcast_to(pixels[..., :3], (height, width, 3)), np.ones((height, width))])
    if image_datablock.is_float:
        pixels[..., :3] = linear_to_srgb(pixels[..., :3])
    return pixels


def composite_over_background(pixels: Array) -> Array:
    alpha = pixels[..., 3:]
    return np.asarray((pixels[..., :3] * alpha * 255 + (1 - alpha) * BACKGROUND_GRAY).round().astype("u1"))


def load_pixels(path: str) -> Array:
    with temporary_data_scope():
        return read_display_pixels(get_blend_data().images.load(path))


def resample_image(values: Array, size: ImageSize) -> Array:
    """Resize an image, pixels or a mask by nearest neighbor, after a box filter if it shrinks by half or more."""
    factor = max(min(values.shape[1] // size[0], values.shape[0] // size[1]), 1)
    if factor > 1 and values.dtype != bool:
        row_count, column_count = values.shape[0] // factor, values.shape[1] // factor
        cropped = values[: row_count * factor, : column_count * factor]
        values = cropped.reshape(row_count, factor, column_count, factor, -1).mean((1, 3))
    x, y = (((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(size, get_image_size(values)))
    return values[y[:, None], x]


def scale_to_fit(width: float, height: float, max_size: ImageSize) -> ImageSize:
    scale = min(max_size[0] / width, max_size[1] / height)
    return max(round(width * scale), 4), max(round(height * scale), 4)


def create_image_buffer(image: Array) -> Rna:
    """Return `image` as an ImBuf. Blender 4.5 cannot set an ImBuf's pixels, so they are passed as uncompressed PNG."""

    def encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    width, height = get_image_size(image)
    scanlines = np.pad(image[::-1].reshape(height, -1), ((0, 0), (1, 0)))  # each starts with filter type 0
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    body = encode_chunk(b"IDAT", zlib.compress(scanlines.tobytes(), 0))
    return imbuf.load_from_buffer(b"\x89PNG\r\n\x1a\n" + header + body + encode_chunk(b"IEND", b""))


class Caption(NamedTuple):
    x: int
    y: int
    text: str
    color: tuple[float, float, float] = (1, 1, 1)
    font_size: int = 14


def measure_text_width(text: str, font_size: int = 14) -> int:
    blf.size(0, font_size)
    return math.ceil(blf.dimensions(0, text)[0])


def encode_image(image: Array, max_side: float, captions: Sequence[Caption] = ()) -> str:
    """Return `image` with `captions` as a base64 PNG, scaled down to `max_side` pixels and to MAX_IMAGE_BYTES."""
    buffer = create_image_buffer(image)
    font: Rna = blf
    with font.bind_imbuf(0, buffer, display_name="sRGB"):
        for caption in captions:
            font.size(0, caption.font_size)
            font.color(0, *caption.color, 1)
            font.position(0, caption.x, caption.y, 0)
            font.draw_buffer(0, caption.text)
    with temporary_directory() as directory:
        path = os.path.join(directory, "preview.png")
        while True:
            scale = max_side / max(buffer.size)
            if scale < 1:
                buffer.resize([max(round(side * scale), 1) for side in buffer.size], method="BILINEAR")
            imbuf.write(buffer, filepath=path)
            byte_count = os.path.getsize(path)
            if byte_count <= MAX_IMAGE_BYTES:
                with open(path, "rb") as file:
                    return base64.b64encode(file.read()).decode()
            max_side = 0.95 * max(buffer.size) * math.sqrt(MAX_IMAGE_BYTES / byte_count)


def measure_exposure(pixels: Array) -> Json:
    """Return the mean luminance of the opaque `pixels`, and the fractions of them that are black and clipped."""
    is_opaque = pixels[..., 3] > 0.5
    colors = pixels[..., :3][is_opaque] if is_opaque.any() else np.zeros((1, 3))
    max_channels = colors.max(1)
    statistics = {
        "mean": (colors @ [0.2126, 0.7152, 0.0722]).mean(),
        "black": (max_channels < 0.02).mean(),
        "clipped": (max_channels > 0.99).mean(),
    }
    return {name: round(float(value), 3) for name, value in statistics.items()}


# ---------------------------------------- Camera views ----------------------------------------
# A CameraView is a camera matrix and a projection, independent of the renderer.

VIEW_ANGLES = dict(  # azimuth and elevation in degrees
    iso=(45, 30), front=(0, 0), back=(180, 0), left=(-90, 0), right=(90, 0), top=(0, 90), bottom=(0, -90)
)
SPECIAL_VIEWS = ("camera", "viewport", "window", "uv")


class SectionPlane(NamedTuple):
    axis: int
    offset: float

    @staticmethod
    def parse(text: str) -> SectionPlane:
        match = re.fullmatch(r"\s*([xyz])\s*=\s*([-+]?(?:\d{1,9}\.?\d*|\.\d+))\s*", text.lower())
        if not match:
            raise ToolError(
                f'Nothing ran: `section` must be a plane on x, y or z, such as "z=1.2", got {quote_value(text)}.'
            )
        return SectionPlane("xyz".index(match[1]), float(match[2]))

    def is_perpendicular_to(self, camera_matrix: Array) -> bool:
        """Return True if the view axis of `camera_matrix`, a rotation or a world matrix, is this plane's normal."""
        return bool(abs(camera_matrix[self.axis, 2]) > 1 - 1e-9)


class CameraView(NamedTuple):
    matrix_world: Array
    projection: Array
    size: ImageSize
    camera: Object | None = None  # if the view is that of a camera in the scene

    def to_clip_space(self, points: Array) -> Array:
        matrix = self.projection @ np.linalg.inv(self.matrix_world)
        return np.asarray(np.einsum("...i,ji->...j", points, matrix[:, :3]) + matrix[:, 3])

    def is_orthographic(self) -> bool:
        return bool(self.projection[3, 3])

    def get_pixels_per_unit(self) -> float:
        """Return the scale of an orthographic view, or 0 for a perspective view."""
        return float(self.size[0] * self.projection[0, 0] / 2) if self.is_orthographic() else 0.0

    def linearize_depth(self, depth: Array) -> Array:
        """Convert normalized device `depth` to the distance in front of the camera."""
        (_, _, scale, offset), (_, _, divisor, constant) = self.projection[2:]
        return np.asarray((offset - depth * constant) / (scale - depth * divisor))

    def get_clip_range(self) -> Array:
        """Return the distances of the near and far planes."""
        return self.linearize_depth(np.array([-1.0, 1.0]))

    def get_viewer_side(self, section: SectionPlane) -> int:
        """Return 1 if the camera is on the positive side of `section`, or else -1."""
        if self.is_orthographic():
            side = self.matrix_world[section.axis, 2]
        else:
            side = self.matrix_world[section.axis, 3] - section.offset
        return -1 if side < -1e-6 else 1

    def is_facing(self, section: SectionPlane) -> bool:
        return self.is_orthographic() and self.camera is None and section.is_perpendicular_to(self.matrix_world)

    def align_near_plane(self, section: SectionPlane) -> CameraView:
        """Return this view, which must face `section`, translated so that `section` is its near plane."""
        near, _ = self.get_clip_range()
        matrix_world = self.matrix_world.copy()
        matrix_world[section.axis, 3] = section.offset + self.get_viewer_side(section) * near
        return self._replace(matrix_world=matrix_world)


def build_view_rotation(azimuth: float, elevation: float) -> Array:
    """Return a camera rotation (3, 3) from degrees. Azimuth 0 looks from the front (-Y), and 90 from the right (+X)."""
    pitch, yaw = np.radians([90 - elevation, azimuth])
    rotation_x = np.array([[1, 0, 0], [0, np.cos(pitch), -np.sin(pitch)], [0, np.sin(pitch), np.cos(pitch)]])
    rotation_z = np.array([[np.cos(yaw), -np.sin(yaw), 0], [np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
    return rotation_z @ rotation_x


def parse_view_rotation(text: str, parameter: Literal["views", "light"] = "views") -> Array:
    """Return the rotation for `text`, which is a key of VIEW_ANGLES or "azimuth,elevation"."""
    with contextlib.suppress(ValueError):  # reported below, like a non-finite angle
        azimuth, elevation = VIEW_ANGLES.get(text) or map(float, text.split(","))
        if math.isfinite(azimuth + elevation):
            return build_view_rotation(azimuth, elevation)
    choices = [*VIEW_ANGLES, *SPECIAL_VIEWS, "a camera's name"] if parameter == "views" else list(VIEW_ANGLES)
    raise ToolError(
        f'Nothing ran: `{parameter}` accepts {", ".join(choices)} or "azimuth,elevation", got {quote_value(text)}.'
    )


def build_camera_matrix(rotation: Array, position: Array) -> Array:
    return np.vstack([np.column_stack([rotation, position]), [0, 0, 0, 1]])


class FramingBounds(NamedTuple):
    target_bounds: Array
    scene_bounds: Array


def build_orthographic_views(names: Iterable[str], framing: FramingBounds, size: ImageSize) -> dict[str, CameraView]:
    """Return views by name that frame the targets at one common scale, with a depth range that spans the scene."""
    rotations = {name: parse_view_rotation(name) for name in names}
    center = framing.target_bounds.mean(0)
    target_extent = framing.target_bounds[1] - center
    units_per_pixel = (max(target_extent @ abs(rotation[:, :2]) / size) for rotation in rotations.values())
    half_size = 1.2 * (max(units_per_pixel, default=0) or 1e-3) * np.array(size)
    depth = 2.2 * max(float(compute_norm(abs(framing.scene_bounds - center).max(0))), half_size[0])
    near = depth / 1000
    projection = np.diag([1 / half_size[0], 1 / half_size[1], -2 / depth, 1])
    projection[2, 3] = -1 - 2 * near / depth
    return {
        name: CameraView(build_camera_matrix(rotation, center + rotation[:, 2] * depth / 2), projection, size)
        for name, rotation in rotations.items()
    }


def build_perspective_view(
    eye: Array, target: Array, lens: float, framing: FramingBounds, size: ImageSize
) -> CameraView:
    """Return the view from `eye` toward `target`, with a focal length of `lens` mm on a 36 mm sensor."""
    offset = eye - target
    distance = float(compute_norm(offset))
    if distance < 1e-9:
        raise ToolError(f"Nothing ran: `eye` must differ from `target`, got the same point {round_values(eye)}.")
    azimuth = math.degrees(math.atan2(offset[0], -offset[1])) if offset[:2].any() else 0
    elevation = math.degrees(math.atan2(offset[2], math.hypot(*offset[:2])))
    near = distance / 200
    far = 2 * float(compute_norm(abs(framing.scene_bounds - eye).max(0))) + 2 * near
    projection = np.diag([lens / 18, lens / 18 * size[0] / size[1], (far + near) / (near - far), 0])
    projection[2, 3] = 2 * far * near / (near - far)
    projection[3, 2] = -1
    return CameraView(build_camera_matrix(build_view_rotation(azimuth, elevation), eye), projection, size)


def get_user_viewport() -> tuple[Rna, Rna]:
    """Return the space and the region of the 3D viewport that the user works in."""
    with override_window_context(use_viewport=True):
        if bpy.app.background or not bpy.context.area:
            raise ToolError("No image was rendered: no 3D viewport is open. Use another view, such as iso or camera.")
        return bpy.context.area.spaces.active, bpy.context.region


def build_viewport_view(max_size: ImageSize) -> CameraView:
    _, region = get_user_viewport()
    size = scale_to_fit(region.width, region.height, max_size)
    return CameraView(np.array(region.data.view_matrix.inverted()), np.array(region.data.window_matrix), size)


def build_camera_view(camera: Object | None, depsgraph: Rna, max_size: ImageSize) -> CameraView:
    if not camera:
        raise ToolError(
            "No image was rendered: the scene has no camera. Use another view, or add a camera and set scene.camera."
        )
    render = depsgraph.scene.render
    width = render.resolution_x * render.pixel_aspect_x
    height = render.resolution_y * render.pixel_aspect_y
    size = scale_to_fit(width, height, max_size)
    evaluated = camera.evaluated_get(depsgraph)
    projection = evaluated.calc_matrix_camera(depsgraph, x=size[0], y=size[1])
    return CameraView(np.array(evaluated.matrix_world.normalized()), np.array(projection), size, camera)


def exclude_backdrop_bounds(geometries: Sequence[tuple[Object, EvaluatedGeometry]], bounds: Array) -> Array:
    """Return the finite `bounds` without backdrops: thin or open objects far larger than those near them."""
    finite = np.flatnonzero(np.isfinite(bounds).all((1, 2)))
    largest_first = finite[(-compute_norm(bounds[finite, 1] - bounds[finite, 0])).argsort()]
    foreground = largest_first
    for count, index in enumerate(largest_first[: min(8, len(finite) - 1)], 1):
        dimensions = bounds[index, 1] - bounds[index, 0]
        obj, geometry = geometries[index]
        mesh: Rna = obj.data if obj.type == "MESH" else None
        is_thin = dimensions.min() <= 0.1 * dimensions.max()
        is_open = mesh and len(mesh.loops) < 2 * len(mesh.edges)
        has_instances = any(len(matrices) > 1 for _, matrices in geometry.meshes)
        if has_instances or not (is_thin or is_open):
            break
        diagonal = compute_norm(dimensions)
        remainder = merge_finite_bounds(bounds[largest_first[count:]])
        is_far_larger = diagonal > 3 * compute_norm(remainder[1] - remainder[0])
        if is_far_larger and compute_bounds_distance(remainder, bounds[index]) < diagonal / 4:
            foreground = largest_first[count:]
    return bounds[foreground]


def compute_framing(geometries: Sequence[tuple[Object, EvaluatedGeometry]], targets: set[Object]) -> FramingBounds:
    """Return the bounds of `targets`, or else of the foreground. Without any geometry, their origins are framed."""
    bounds = compute_geometry_bounds([geometry for _, geometry in geometries])
    indices = [index for index, (obj, _) in enumerate(geometries) if obj in targets or not targets]
    target_bounds = merge_bounds(bounds[indices] if targets else exclude_backdrop_bounds(geometries, bounds))
    if target_bounds is None:
        origins = [geometries[index][1].matrix[:3, 3] for index in indices] or np.zeros((1, 3))
        target_bounds = compute_point_bounds(np.nan_to_num(origins, posinf=0, neginf=0)) + [[-1], [1]]
    return FramingBounds(target_bounds, merge_finite_bounds(np.concatenate([bounds, [target_bounds]])))


# ---------------------------------------- Material colors and scene triangles ----------------------------------------

DEFAULT_MATERIAL_COLOR = (0.8, 0.8, 0.8, 1.0)
MEAN_COLOR_CACHE: dict[tuple[object, ...], tuple[float, ...]] = {}


def compute_mean_color(image_datablock: Rna) -> tuple[float, ...]:
    """Return the mean linear RGB color. It is cached unless the image has unsaved changes."""
    packed_size = image_datablock.packed_file and image_datablock.packed_file.size
    key = image_datablock.session_uid, image_datablock.filepath_raw, tuple(image_datablock.generated_color), packed_size
    if image_datablock.is_dirty or key not in MEAN_COLOR_CACHE:
        colors = read_display_pixels(image_datablock)[..., :3]
        sampled_colors = colors[:: 1 + len(colors) // 64].reshape(-1, 3)
        MEAN_COLOR_CACHE[key] = tuple((sampled_colors**2.2).mean(0).tolist())
    return MEAN_COLOR_CACHE[key]


def estimate_socket_color(node_socket: Rna, default: Sequence[float]) -> Sequence[float]:
    source_node = node_socket.links[0].from_node if node_socket.is_linked else None
    if not source_node:
        return tuple(node_socket.default_value)
    if source_node.type == "RGB":
        return tuple(source_node.outputs[0].default_value)
    for node in collect_upstream_nodes(node_socket.id_data, source_node):
        if node.type == "VALTORGB":
            return tuple(node.color_ramp.evaluate(0.5))
        texture = node.image if node.type == "TEX_IMAGE" else None
        if texture and not texture.colorspace_settings.is_data and texture.size[0]:
            return compute_mean_color(texture)
    return tuple(default)


def estimate_material_color(material: Rna) -> tuple[float, ...]:
    """Return the RGBA color of the shader that reaches the output, or the viewport color if it cannot be estimated."""
    if not material:
        return DEFAULT_MATERIAL_COLOR
    for node in get_rendered_nodes(material):
        if node.outputs and node.outputs[0].type == "SHADER":
            color_socket = node.inputs.get("Base Color") or node.inputs.get("Color")
            emission = node.inputs.get("Emission Color")
            if emission and node.inputs["Emission Strength"].default_value >= 1 and any(emission.default_value[:3]):
                color_socket = emission
            if color_socket and color_socket.type == "RGBA":
                return (*estimate_socket_color(color_socket, material.diffuse_color)[:3], 1.0)
    return tuple(material.diffuse_color)


def override_viewport_colors(exit_stack: contextlib.ExitStack) -> None:
    """Set each material's viewport color to its shader's color until `exit_stack` closes.

    Solid shading displays the viewport color, which a render ignores.
    """
    for material in get_blend_data().materials:
        if material.users and not material.is_grease_pencil:
            patch_attributes(exit_stack, material, diffuse_color=estimate_material_color(material))
    update_view_layer()


def build_world_edges(meshes: Iterable[InstancedMesh]) -> tuple[Array, Array]:
    """Return the world-space vertices (n, 3) and the edges (m, 2) of all instances of `meshes`."""
    return concatenate_instances(((mesh.points, mesh.edges, matrices) for mesh, matrices in meshes), 2)


class TriangleMesh:
    """The world-space triangles of `geometries`, or the part of them that remains after `slice_by_plane`."""

    def __init__(self, geometries: GeometryByObject, vertices: Array, triangles: Array, source_indices: Array) -> None:
        self.geometries = geometries
        self.objects = list(geometries)
        self.vertices = vertices
        self.triangles = triangles
        self.source_indices = source_indices  # of each triangle in the unsliced mesh
        triangle_counts = [geometry.count_triangles() for geometry in geometries.values()]
        self.object_ids = np.repeat(np.arange(len(geometries)), triangle_counts)[source_indices]

    @staticmethod
    def from_geometries(geometries: GeometryByObject) -> TriangleMesh:
        meshes = (
            (mesh.points, mesh.triangles, matrices)
            for geometry in geometries.values()
            for mesh, matrices in geometry.meshes
        )
        vertices, triangles = concatenate_instances(meshes, 3)
        return TriangleMesh(geometries, vertices, triangles, np.arange(len(triangles)))

    def list_instanced_meshes(self) -> list[InstancedMesh]:
        return [instanced for geometry in self.geometries.values() for instanced in geometry.meshes]

    def get_triangle_mask(self, objects: set[Object]) -> Array:
        """Return a mask of the triangles that belong to `objects`."""
        return np.asarray(np.array([obj in objects for obj in self.objects], bool)[self.object_ids])

    @functools.cached_property
    def colors(self) -> Array:
        """The linear RGB color of each triangle, by source index."""
        get_color = functools.cache(estimate_material_color)
        colors = [np.empty((0, 3))]
        for obj, geometry in self.geometries.items():
            overrides = {index: slot.material for index, slot in enumerate(obj.material_slots) if slot.link == "OBJECT"}
            for mesh, matrices in geometry.meshes:
                materials = [overrides.get(index, material) for index, material in enumerate(mesh.materials or [None])]
                palette = np.array([get_color(material)[:3] for material in materials])
                slot_indices = mesh.triangle_materials.clip(0, len(palette) - 1)
                colors.append(np.tile(palette[slot_indices], (len(matrices), 1)))
        return np.concatenate(colors)

    @functools.cached_property
    def winding_signs(self) -> Array:
        """By source index, -1 for the triangles of mirrored instances, whose winding is reversed, and 1 for others."""
        signs = [
            np.sign(np.linalg.det(matrices[:, :3, :3])).repeat(len(mesh.triangles))
            for mesh, matrices in self.list_instanced_meshes()
        ]
        return np.concatenate([np.empty(0), *signs])

    def slice_by_plane(self, section: SectionPlane, removed_side: int) -> CrossSection:
        """Return this unsliced mesh without the `removed_side` (1 or -1) of `section`, and the outline of the cut.

        The corners of each crossing triangle are rotated so that the apex, which is alone on its side, comes first.
        """
        heights = (self.vertices[:, section.axis] - section.offset) * removed_side
        is_removed = heights[self.triangles] > 1e-7
        removed_counts = is_removed.sum(1)
        crossing = np.flatnonzero((removed_counts == 1) | (removed_counts == 2))
        is_apex_removed = removed_counts[crossing] == 1
        apex_corners = (is_removed[crossing] == is_apex_removed[:, None]).argmax(1)
        apex, second, third = (self.triangles[crossing, (apex_corners + step) % 3] for step in range(3))
        edge_ends = np.column_stack([second, third])
        segments, _ = intersect_edges_with_plane(
            self.vertices[apex, None], self.vertices[edge_ends], heights[apex, None], heights[edge_ends]
        )
        second_cut = len(self.vertices) + 2 * np.arange(len(crossing))  # indices of the new vertices
        third_cut = second_cut + 1
        uncut = np.flatnonzero(removed_counts == 0)
        source_indices, triangles = zip(
            (uncut, self.triangles[uncut]),
            (crossing[~is_apex_removed], np.column_stack([apex, second_cut, third_cut])[~is_apex_removed]),
            (crossing[is_apex_removed], np.column_stack([second_cut, second, third])[is_apex_removed]),
            (crossing[is_apex_removed], np.column_stack([second_cut, third, third_cut])[is_apex_removed]),
        )
        vertices = np.concatenate([self.vertices, segments.reshape(-1, 3)])
        sliced_mesh = TriangleMesh(self.geometries, vertices, np.concatenate(triangles), np.concatenate(source_indices))
        is_forward = is_apex_removed == (self.winding_signs[crossing] > 0)
        return CrossSection(sliced_mesh, np.where(is_forward[:, None, None], segments, segments[:, ::-1]), crossing)


class CrossSection(NamedTuple):
    sliced_mesh: TriangleMesh
    outline: Array  # segments (n, 2, 3), consistently oriented around each solid
    source_indices: Array  # of the triangle that each segment came from


# ---------------------------------------- Renderers ----------------------------------------
# A view is drawn by an offscreen 3D viewport, by a render of a scratch scene, or by the software rasterizer, which
# needs no OpenGL and supports any section plane. `choose_renderer` selects one before anything is drawn.


class Renderer:
    """The base class of the renderers, which draw the views of one frame at a time."""

    needs_scratch_scene = False  # even for the current frame
    isolates_objects = False  # the scratch scene contains only the objects to draw
    supports_oblique_sections = False

    def prepare_scene(self, depsgraph: Rna, exit_stack: contextlib.ExitStack) -> None:
        pass

    def render_view(self, view: CameraView, depsgraph: Rna, get_mesh: Callable[[], TriangleMesh]) -> Array:
        """Return either RGBA float pixels or a finished uint8 image."""
        raise NotImplementedError


def get_solid_shading_settings(shading: str) -> Json:
    return {
        "light": "STUDIO",
        "color_type": "MATERIAL",
        "show_object_outline": True,
        "show_backface_culling": False,
        "show_xray": shading == "xray",
        "xray_alpha": 0.5,
    }


def read_framebuffer(size: ImageSize) -> Array:
    width, height = size
    framebuffer: Rna = gpu.state.active_framebuffer_get()
    buffer = framebuffer.read_color(0, 0, width, height, 4, 0, "UBYTE")
    buffer.dimensions = width * height * 4
    return np.array(buffer, "u1").reshape(height, width, 4)[..., :3]


class OffScreenRenderer(Renderer):
    """Draws a 3D viewport into an offscreen buffer, so the result does not depend on what covers the window."""

    def __init__(self, shading: str | None, use_user_settings: bool = False) -> None:
        self.shading = shading
        self.use_user_settings = use_user_settings  # the user's overlays, and their shading unless `shading` is set

    def find_viewport(self) -> tuple[Rna, Rna]:
        """Return a viewport's space and region, preferably from another workspace, so the user's is not modified."""
        if self.use_user_settings:
            return get_user_viewport()
        window: Rna = bpy.context.window
        for screen in sorted(get_blend_data().screens, key=lambda screen: screen == window.screen):
            for area, region in find_3d_viewports(screen):
                if not area.spaces.active.local_view:
                    return area.spaces.active, region
        return get_user_viewport()

    def render_view(self, view: CameraView, depsgraph: Rna, get_mesh: Callable[[], TriangleMesh]) -> Array:
        space, region = self.find_viewport()
        matrices = [mathutils.Matrix(matrix.tolist()) for matrix in (np.linalg.inv(view.matrix_world), view.projection)]
        with contextlib.ExitStack() as exit_stack:
            if not self.use_user_settings:
                patch_attributes(exit_stack, space.overlay, show_overlays=False)
                patch_attributes(exit_stack, space, use_local_collections=False)
            if self.shading == "material":
                patch_attributes(exit_stack, space.shading, type="MATERIAL")
            elif self.shading or not self.use_user_settings:
                settings = get_solid_shading_settings(self.shading or "solid")
                settings["background_type"] = "VIEWPORT"
                settings["background_color"] = ((BACKGROUND_GRAY / 255) ** 2.2,) * 3
                patch_attributes(exit_stack, space.shading, type="SOLID", **settings)
            gpu_types: Rna = gpu.types
            offscreen = gpu_types.GPUOffScreen(*view.size)
            exit_stack.callback(offscreen.free)
            offscreen.draw_view3d(
                depsgraph.scene, depsgraph.view_layer, space, region, *matrices, do_color_management=True
            )
            with offscreen.bind():
                return read_framebuffer(view.size)


def capture_window(max_size: ImageSize) -> Array:
    with temporary_directory() as directory:
        path = os.path.join(directory, "window.png")
        bpy.ops.screen.screenshot(filepath=path)
        image = composite_over_background(load_pixels(path))
    if not image.any():  # the front buffer can be black when the back buffer is not
        bpy.ops.wm.redraw_timer(type="DRAW_WIN_SWAP", iterations=1)
        image = read_framebuffer(get_image_size(image))
    if not image.any():
        raise ToolError("No image was rendered: the system returns a black screenshot. Use the view `viewport`.")
    return resample_image(image, scale_to_fit(*get_image_size(image), max_size)).astype("u1")


def set_output_format(render: Rna, file_format: str) -> None:
    if hasattr(render.image_settings, "media_type"):  # Blender 5
        render.image_settings.media_type = "VIDEO" if file_format == "FFMPEG" else "IMAGE"
    render.image_settings.file_format = file_format


@worker_entry_point
def probe_opengl(_parent: ParentChannel, _argument: None) -> ToolResult:
    render = get_scene().render
    render.engine = "BLENDER_WORKBENCH"
    render.resolution_percentage = 1
    bpy.ops.render.render()
    return ToolResult({})


@functools.cache
def has_opengl() -> bool:
    """Return True if OpenGL is available. A worker tests it, because a process that lacks it crashes on first use."""
    if not bpy.app.background:
        return True
    with contextlib.closing(Worker()) as worker:
        return not worker.run(probe_opengl, None, check_cancelled=lambda: None).error


def create_uniform_world(gray_level: float) -> Rna:
    world = enable_nodes(get_blend_data().worlds.new("Scratch"))
    find_node_by_type(world.node_tree, "BACKGROUND").inputs[0].default_value = gray_level, gray_level, gray_level, 1
    return world


def create_scratch_camera(view: CameraView) -> Object:
    camera_data = get_blend_data().cameras.new("Scratch")
    camera_data.clip_start, camera_data.clip_end = view.get_clip_range().clip(1e-6)
    long_side_scale = view.projection.diagonal()[:2].min()
    if view.is_orthographic():
        camera_data.type = "ORTHO"
        camera_data.ortho_scale = 2 / long_side_scale
    else:
        camera_data.lens = long_side_scale * camera_data.sensor_width / 2
    camera: Object = get_blend_data().objects.new("Scratch", camera_data)
    camera.matrix_world = mathutils.Matrix(view.matrix_world.tolist())
    return camera


class EngineRenderer(Renderer):
    """Renders a scratch scene with Workbench, with Cycles and a preview light, or with the scene's own settings."""

    needs_scratch_scene = True

    def __init__(self, shading: str, light_rotation: Array | None) -> None:
        self.shading = shading
        self.light_rotation = light_rotation
        self.isolates_objects = shading != "rendered"
        self.output_directory = ""

    def prepare_scene(self, depsgraph: Rna, exit_stack: contextlib.ExitStack) -> None:
        scene = depsgraph.scene
        render = scene.render
        self.output_directory = exit_stack.enter_context(temporary_directory())
        for event in ("render_init", "render_pre", "render_post", "render_write", "render_complete"):
            handlers = get_handler_lists()[event]
            exit_stack.callback(handlers.extend, list(handlers))
            handlers.clear()
        scene.animation_data_clear()
        scene.timeline_markers.clear()
        # Blender 5 renders a still at the frame of the user's scene, so this renders a one-frame animation.
        scene.frame_start = scene.frame_end = scene.frame_current
        for feature in ("compositing", "sequencer", "border", "stamp", "multiview", "motion_blur", "freestyle"):
            setattr(render, "use_" + feature, False)
        render.use_overwrite = True
        render.resolution_percentage = 100
        render.dither_intensity = 0
        render.pixel_aspect_x = render.pixel_aspect_y = 1
        set_output_format(render, "PNG")
        render.image_settings.color_mode = "RGBA"
        render.image_settings.color_depth = "8"
        if self.shading == "rendered":
            self.limit_samples(scene)
        else:
            self.configure_workbench(scene, exit_stack)
        if self.light_rotation is not None or self.shading == "material":
            self.configure_preview_light(scene, exit_stack)

    def limit_samples(self, scene: Rna) -> None:
        if scene.render.engine != "CYCLES" and not has_opengl():
            scene.render.engine = "CYCLES"
        scene.eevee.taa_render_samples = min(scene.eevee.taa_render_samples, 4)
        scene.cycles.samples = min(scene.cycles.samples, 8)
        scene.cycles.time_limit = 10  # seconds, because a running render cannot be interrupted
        for layer in scene.view_layers:
            layer.samples = 0

    def configure_workbench(self, scene: Rna, exit_stack: contextlib.ExitStack) -> None:
        for obj in scene.objects:
            patch_attributes(exit_stack, obj, hide_render=False)
        scene.render.film_transparent = True
        scene.render.engine = "BLENDER_WORKBENCH"
        scene.display.render_aa = "FXAA"
        patch_attributes(exit_stack, scene.display.shading, **get_solid_shading_settings(self.shading))
        patch_attributes(exit_stack, scene.view_settings, view_transform="Standard", look="None", exposure=0, gamma=1)

    def configure_preview_light(self, scene: Rna, exit_stack: contextlib.ExitStack) -> None:
        for obj in scene.objects:
            if obj.type == "LIGHT":
                patch_attributes(exit_stack, obj, hide_render=True)
        scene.render.engine = "CYCLES"
        patch_attributes(exit_stack, scene.cycles, device="CPU", samples=8, use_denoising=False, max_bounces=2)
        sun = get_blend_data().objects.new("Scratch", get_blend_data().lights.new("Scratch", "SUN"))
        scene.collection.objects.link(sun)
        if self.light_rotation is None:
            scene.world = create_uniform_world(0.5)
            sun.data.energy = 1.8
            sun.rotation_euler = 0.7, 0.2, 0.3
        else:
            scene.world = create_uniform_world(0.02)
            sun.data.energy = 3
            sun.rotation_euler = mathutils.Matrix(self.light_rotation.tolist()).to_euler()

    def render_view(self, view: CameraView, depsgraph: Rna, get_mesh: Callable[[], TriangleMesh]) -> Array:
        scene = depsgraph.scene
        original_camera = scene.camera
        scene.camera = view.camera or create_scratch_camera(view)
        scene.render.resolution_x, scene.render.resolution_y = view.size
        scene.render.filepath = os.path.join(self.output_directory, "panel")
        with contextlib.redirect_stdout(io.StringIO()):
            bpy.ops.render.render(scene=scene.name, layer=depsgraph.view_layer.name, animation=True)
        scene.camera = original_camera
        return load_pixels(scene.render.frame_path(frame=scene.frame_start))


def compute_outline_mask(object_ids: Array) -> Array:
    """Return a mask of the pixels of `object_ids` (height, width) whose right or upper neighbor has another id."""
    differs_above = np.diff(object_ids, axis=0, append=object_ids[-1:]) != 0
    differs_right = np.diff(object_ids, axis=1, append=object_ids[:, -1:]) != 0
    return np.asarray(differs_above | differs_right)


class SoftwareRenderer(Renderer):
    """Draws flat-shaded faces, normals, depth or a wireframe with the software rasterizer."""

    supports_oblique_sections = True

    def __init__(self, shading: str, check_cancelled: CancelCheck) -> None:
        self.shading = shading
        self.check_cancelled = check_cancelled

    def render_view(self, view: CameraView, depsgraph: Rna, get_mesh: Callable[[], TriangleMesh]) -> Array:
        mesh = get_mesh()
        image = create_blank_image(view.size)
        if self.shading == "wireframe":
            vertices, edges = build_world_edges(mesh.list_instanced_meshes())
            draw_lines(image, view.to_clip_space(vertices)[edges], (230, 230, 230))
            return image
        clip_points = view.to_clip_space(mesh.vertices)
        depth_buffer, index_buffer = rasterize_triangles(clip_points, mesh.triangles, view.size, self.check_cancelled)
        is_covered = index_buffer >= 0
        if not is_covered.any():
            return image
        if self.shading == "depth":
            distances = view.linearize_depth(depth_buffer[is_covered])
            normalized = (distances - distances.min()) / max(np.ptp(distances), 1e-6 * distances.max())
            image[is_covered] = (255 - 185 * normalized)[:, None]
            return image
        visible_triangles, color_indices = np.unique(index_buffer[is_covered], return_inverse=True)
        source_indices = mesh.source_indices[visible_triangles]
        normals = normalize_vectors(compute_area_vectors(mesh.vertices[mesh.triangles[visible_triangles]]))
        normals = normals * mesh.winding_signs[source_indices, None]
        if self.shading == "normals":
            colors = (normals + 1) / 2
        else:
            light_direction = normalize_vectors(np.array([-0.3, 0.55, 0.78]))  # in camera space
            brightness = 0.12 + 0.6 * abs(normals @ view.matrix_world[:3, :3] @ light_direction)
            colors = linear_to_srgb(mesh.colors[source_indices] * brightness[:, None])
        image[is_covered] = (255 * colors).round().astype("u1")[color_indices]
        if self.shading != "normals":
            image[compute_outline_mask(np.where(is_covered, mesh.object_ids[index_buffer], -1))] //= 3
        return image


def choose_renderer(
    shading: str | None, light_rotation: Array | None, has_oblique_section: bool, check_cancelled: CancelCheck
) -> tuple[Renderer, list[str]]:
    """Return the renderer for a call, and warnings about the arguments that it cannot honor."""
    mode = shading or "solid"
    has_light = light_rotation is not None
    warnings = []
    if mode in ("wireframe", "normals", "depth"):
        if has_light:
            warnings.append(f"`light` has no effect with shading {mode!r}.")
        return SoftwareRenderer(mode, check_cancelled), warnings
    if has_oblique_section:
        if mode != "solid" or has_light:
            warnings.append("A `section` that is not viewed head-on is drawn in solid shading, without `light`.")
        return SoftwareRenderer("solid", check_cancelled), warnings
    if mode == "rendered" or has_light or (mode == "material" and bpy.app.background):
        return EngineRenderer(mode, light_rotation), []
    if not bpy.app.background:
        return OffScreenRenderer(shading), []
    if has_opengl():
        return EngineRenderer(mode, None), []
    return SoftwareRenderer("solid", check_cancelled), ["This Blender has no OpenGL, so shading is flat and opaque."]


def diagnose_lighting(scene: Rna, exposure: Json) -> list[str]:
    """Return a warning with the likely cause if `exposure`, from `measure_exposure`, is black or overexposed."""
    lights = [obj for obj in scene.objects if obj.type == "LIGHT" and not obj.hide_render and obj.data.energy > 0]
    strongest = max(lights, key=lambda obj: obj.data.energy * (100 if obj.data.type == "SUN" else 1), default=None)
    background = next((node for node in get_rendered_nodes(scene.world) if node.type == "BACKGROUND"), None)
    world_strength = background.inputs["Strength"].default_value if background else 0
    world_cause = f"the world's strength is {world_strength:g}"
    causes = []
    if scene.view_settings.exposure:
        causes.append(f"view_settings.exposure is {scene.view_settings.exposure:g}")
    if strongest:
        causes.append(f"the strongest light is {strongest.name!r}, with energy {strongest.data.energy:g}")
    if exposure["clipped"] > 0.3:
        return [f"The image is overexposed, so there is too much light: {'; '.join([*causes, world_cause])}."]
    if exposure["black"] < 0.95:
        return []
    if not lights:
        return [f"The image is black: the scene has no light that renders, and {world_cause}."]
    details = "; ".join(causes)
    return [f"The image is black: the light is too weak or occluded, or the camera is inside an object ({details})."]


# ---------------------------------------- Annotations and visibility ----------------------------------------
# Overlays are drawn, and visibility is measured, after rendering, so that they are the same for every renderer.

HIGHLIGHT_COLOR = (255, 40, 200)
LINE_COLOR = (255, 200, 60)
AXIS_COLORS = ((200, 130, 120), (140, 200, 130), (130, 150, 210))
MAX_LABELS = 30
LABEL_FONT_SIZE = 12


def rasterize_section_caps(outline: Array, object_ids: Array, view: CameraView, size: ImageSize) -> Array:
    """Return the id of the object whose cut face covers each pixel, or -1, from `outline` and its `object_ids`.

    Each scanline is filled where an object's winding number is nonzero, provided that it returns to zero. It does not
    for an open surface, which has no interior.
    """
    width, height = size
    cap_ids = np.full(width * height, -1)
    clip_points = view.to_clip_space(outline)
    is_in_front = (clip_points[..., 3] > 0).all(1)
    segments = (clip_points[is_in_front, :, :2] / clip_points[is_in_front, :, 3:] + 1) / 2 * size - [0.5, 0.50013]
    first_rows, end_rows = np.ceil(np.sort(segments[..., 1]).clip(0, height)).astype(int).T
    segment_indices, y = expand_run_lengths(end_rows - first_rows)
    y += first_rows[segment_indices]
    starts = segments[segment_indices, 0]
    directions = segments[segment_indices, 1] - starts
    x = np.ceil(starts[:, 0] + directions[:, 0] * (y - starts[:, 1]) / directions[:, 1]).clip(0, width).astype(int)
    ids = object_ids[is_in_front][segment_indices]
    order = np.lexsort([x, y, ids])
    x, y, ids = x[order], y[order], ids[order]
    _, scanlines = np.unique(ids * height + y, return_inverse=True)
    winding_steps = np.sign(directions[order, 1])
    winding_steps *= (np.bincount(scanlines, winding_steps) == 0)[scanlines]
    span_starts = np.flatnonzero(winding_steps.cumsum()[:-1])
    spans, offsets = expand_run_lengths(x[span_starts + 1] - x[span_starts])
    cap_ids[(y * width + x)[span_starts][spans] + offsets] = ids[span_starts][spans]
    return cap_ids.reshape(height, width)


class VisibilityBuffer:
    """Computes the frontmost object at each pixel of `view` with the software rasterizer."""

    def __init__(
        self, full_mesh: TriangleMesh, section: SectionPlane | None, view: CameraView, check_cancelled: CancelCheck
    ) -> None:
        self.full_mesh = full_mesh
        self.cross_section = full_mesh.slice_by_plane(section, view.get_viewer_side(section)) if section else None
        self.mesh = self.cross_section.sliced_mesh if self.cross_section else full_mesh
        self.view = view
        self.check_cancelled = check_cancelled

    def rasterize_ids(
        self, size: ImageSize, view: CameraView | None = None, objects: set[Object] | None = None
    ) -> tuple[Array, Array]:
        """Return the depth and the object id, or -1, at each pixel. `objects` restricts what is drawn."""
        view = view or self.view
        selection = slice(None) if objects is None else self.mesh.get_triangle_mask(objects)
        depth_buffer, index_buffer = rasterize_triangles(
            view.to_clip_space(self.mesh.vertices), self.mesh.triangles[selection], size, self.check_cancelled
        )
        object_ids = np.append(self.mesh.object_ids[selection], -1)[index_buffer]
        if self.cross_section:
            _, outline, source_indices = self.cross_section
            if objects is not None:
                is_selected = self.full_mesh.get_triangle_mask(objects)[source_indices]
                outline, source_indices = outline[is_selected], source_indices[is_selected]
            cap_ids = rasterize_section_caps(outline, self.full_mesh.object_ids[source_indices], view, size)
            object_ids = np.where(cap_ids >= 0, cap_ids, object_ids)
            depth_buffer[cap_ids >= 0] = -1
        return depth_buffer, object_ids

    def compute_coverage(
        self, objects: set[Object], size: ImageSize, view: CameraView, lines: Array
    ) -> tuple[Array, Array]:
        """Return a mask of the pixels that `objects` or their `lines` cover, and each pixel's occluder id or -1."""
        target_depths, _ = self.rasterize_ids(size, view, objects)
        for x, y, depths in rasterize_lines(view.to_clip_space(lines), size):
            np.minimum.at(target_depths, (y, x), depths - 1e-4)
        other_depths, other_ids = self.rasterize_ids(size, view, set(self.mesh.objects) - objects)
        return np.isfinite(target_depths), np.where(other_depths < target_depths - 1e-7, other_ids, -1)

    def measure_visibility(self, objects: set[Object], lines: Array) -> Json:
        """Return the visible fraction of the silhouette of `objects`, or of their `lines` if they have no faces.

        It is sampled on a grid that is fitted to the silhouette, up to four times the size of the frame.
        """
        resolution = 128
        triangles = self.mesh.triangles.compress(self.mesh.get_triangle_mask(objects), axis=0)
        points = take_rows(self.mesh.vertices, np.flatnonzero(np.bincount(triangles.ravel())))
        if len(points):
            lines = lines[:0]
        else:
            points = lines.reshape(-1, 3)
        clip_points = self.view.to_clip_space(points)
        grid_bounds = np.array([[-4, -4], [4, 4]])
        if len(points) and (clip_points[:, 3] > 0).all():
            grid_bounds = compute_point_bounds((clip_points[:, :2] / clip_points[:, 3:]).clip(-4, 4))
        low, high = grid_bounds + [[-1e-3], [1e-3]]
        zoom = np.diag([*(2 / (high - low)), 1, 1])
        zoom[:2, 3] = (low + high) / (low - high)
        zoomed_view = self.view._replace(projection=zoom @ self.view.projection)
        is_covered, occluder_ids = self.compute_coverage(objects, (resolution, resolution), zoomed_view, lines)
        covered_count = int(is_covered.sum())
        if not covered_count:
            if len(points) and (abs(clip_points[:, :3]) > clip_points[:, 3:]).any(1).all():
                return {"visible": 0.0, "out_of_frame": 1.0}
            return {"visible": 0.0, "note": "No face of the targets is visible in this view."}
        sample_positions = low + (high - low) * (np.arange(resolution)[:, None] + 0.5) / resolution
        is_column_in_frame, is_row_in_frame = abs(sample_positions).T <= 1
        is_in_frame = is_covered & is_column_in_frame & is_row_in_frame[:, None]
        occluder_counts = Counter(occluder_ids[is_in_frame].tolist())
        visible_count = occluder_counts.pop(-1, 0)
        return omit_empty(
            visible=round(visible_count / covered_count, 3),
            blockers=[self.mesh.objects[object_id].name_full for object_id, _ in occluder_counts.most_common(8)],
            out_of_frame=round(float(1 - is_in_frame.sum() / covered_count), 3) or None,
        )


def build_gizmo_lines(obj: Rna, matrix: Array, scale: float) -> Array:
    """Return world-space lines (n, 2, 3) that represent a camera or a light, and show its direction."""
    if obj.type == "CAMERA":
        corners = np.array([[-0.5, -0.3, -1], [0.5, -0.3, -1], [0.5, 0.3, -1], [-0.5, 0.3, -1]])
        lines = [*([np.zeros(3), corner] for corner in corners), *zip(corners, np.roll(corners, 1, axis=0))]
    else:
        diagonals = normalize_vectors(np.array([[1.0, 1, 1], [1, -1, 1]]))
        lines = [[-0.3 * direction, 0.3 * direction] for direction in (*np.eye(3), *diagonals)]
        if obj.data.type != "POINT":
            lines.append([np.zeros(3), np.array([0, 0, -1.5])])
    return np.asarray(np.array(lines) * scale @ normalize_vectors(matrix[:3, :3].T) + matrix[:3, 3])


def build_bone_lines(bones: Array) -> Array:
    """Return the edges of an octahedron for each of `bones` (n, 2, 3), which are heads and tails."""
    heads, tails = bones.transpose(1, 0, 2)
    axes = tails - heads
    tangents = normalize_vectors(cross(axes, np.eye(3)[abs(axes).argmin(1)])) * compute_norm(axes)[:, None] / 10
    bitangents = cross(normalize_vectors(axes), tangents)
    ring = [heads + axes / 8 + offset for offset in (tangents, bitangents, -tangents, -bitangents)]
    edges = [(start, end) for index, start in enumerate(ring) for end in (heads, tails, ring[index - 1])]
    return np.concatenate([np.stack(edge, axis=1) for edge in edges])


def find_interior_pixel(mask: Array) -> tuple[int, int]:
    """Return the x and y of a pixel deep inside `mask`: the most central one that remains after repeated erosion."""
    for _ in range(20):
        padded = np.pad(mask, 1)
        eroded = mask & padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2]
        if not eroded.any():
            break
        mask = eroded
    points = np.argwhere(mask)
    y, x = points[compute_norm(points - points.mean(0)).argmin()]
    return int(x), int(y)


class SheetPanel:
    """One image of a contact sheet, with its captions and its entry in the response's `views`."""

    def __init__(self, image: Array, title: str, view: CameraView | None = None) -> None:
        self.image = image
        self.title = title
        self.view = view
        self.captions: list[Caption] = []
        self.label_anchors: dict[str, tuple[int, int]] = {}  # a pixel of each labeled object
        self.report: Json = {}

    def update_report(self, **fields: Any) -> None:
        self.report |= omit_empty(**fields)

    def draw_world_lines(self, lines: Array, depth_buffer: Array | None = None) -> None:
        assert self.view
        draw_lines(self.image, self.view.to_clip_space(lines), LINE_COLOR, depth_buffer)

    def draw_pixel_line(self, start: Array | Sequence[float], end: Sequence[float], color: Sequence[int]) -> None:
        draw_lines(self.image, uv_to_clip_space(np.array([[start, end]]) / get_image_size(self.image)), color)

    def draw_highlight(self, mask: Array) -> None:
        self.image[mask] = 0.4 * self.image[mask] + 0.6 * np.array(HIGHLIGHT_COLOR)

    def draw_cross_section(self, cross_section: CrossSection, full_mesh: TriangleMesh) -> None:
        """Fill the cut faces with a darker shade of their object's color, and outline them in black."""
        assert self.view
        _, outline, source_indices = cross_section
        object_ids = full_mesh.object_ids[source_indices]
        cap_ids = rasterize_section_caps(outline, object_ids, self.view, self.view.size)
        colors = np.zeros((len(full_mesh.objects), 3))
        colors[object_ids] = 255 * linear_to_srgb(0.18 * full_mesh.colors[source_indices] + 0.004)
        self.image[cap_ids >= 0] = colors[cap_ids[cap_ids >= 0]]
        # The outline can lie in the near plane, so its depth is set to 0 to keep it from being clipped.
        draw_lines(self.image, self.view.to_clip_space(outline) * [1, 1, 0, 1], (0, 0, 0))

    def add_labels(self, object_ids: Array, names: dict[int, str], foreground_mask: Array) -> None:
        """Draw each of `names` on free background near its object, with a leader line. Report how many did not fit."""
        width, height = get_image_size(self.image)
        x_scale = width / object_ids.shape[1]
        pixel_counts = Counter(object_ids[np.isin(object_ids, list(names))].tolist())
        for object_id, _ in pixel_counts.most_common(MAX_LABELS):
            x, y = find_interior_pixel(object_ids == object_id)
            anchor = int((x + 0.5) * x_scale), int((y + 0.5) * height / object_ids.shape[0])
            self.label_anchors[names[object_id]] = anchor
        step = 4  # pixels between candidate positions
        occupied_cost = 1e6
        costs = resample_image(foreground_mask, (width // step, height // step)).astype("f8")
        costs[-6:, :30] = costs[:5] = costs[:12, -12:] = occupied_cost  # the title, the scale bar and the axes
        for x, y in self.label_anchors.values():
            costs[max(y // step - 1, 0) : y // step + 2, max(x // step - 1, 0) : x // step + 2] = occupied_cost
        labels = []
        for name, (x, y) in self.label_anchors.items():
            text = name if len(name) <= 24 else name[:11] + "…" + name[-12:]
            columns = measure_text_width(text, LABEL_FONT_SIZE) // step + 3
            rows = 5
            sums = np.pad(costs.cumsum(0).cumsum(1), ((1, 0), (1, 0)))  # a summed-area table
            overlaps = sums[rows:, columns:] - sums[:-rows, columns:] - sums[rows:, :-columns] + sums[:-rows, :-columns]
            row, column = np.indices(overlaps.shape)
            scores = overlaps * 20 + np.hypot(column + columns / 2 - x / step, row + rows / 2 - y / step)
            if scores.size and scores.min() < occupied_cost:
                bottom, left = map(int, np.unravel_index(scores.argmin(), scores.shape))
                costs[bottom : bottom + rows, left : left + columns] = occupied_cost
                labels.append((left * step, bottom * step, (columns - 1) * step, text))
                self.draw_pixel_line((x, y), ((left + columns / 2) * step, (bottom + 2) * step), (255, 255, 255))
                self.image[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2] = 255
        for left, bottom, label_width, text in labels:
            self.image[bottom : bottom + 16, left : left + label_width] = 0
            self.captions.append(Caption(left + 2, bottom + 4, text, font_size=LABEL_FONT_SIZE))
        if len(pixel_counts) > len(labels):
            self.update_report(unlabelled=len(pixel_counts) - len(labels))

    def add_axes(self, view: CameraView) -> None:
        origin = np.array([self.image.shape[1] - 24, 20])
        for name, direction, color in zip("XYZ", view.matrix_world[:3, :2], AXIS_COLORS):
            if compute_norm(direction) > 0.2:
                self.draw_pixel_line(origin, origin + 11 * direction, color)
                x, y = (origin + 16 * direction - 3).astype(int).tolist()
                red, green, blue = (channel / 255 for channel in color)
                self.captions.append(Caption(x, y, name, (red, green, blue), 9))

    def add_scale_bar(self, pixels_per_unit: float) -> None:
        max_width = self.image.shape[1] / 4
        unit = "units" if get_scene().unit_settings.system == "NONE" else "m"
        pixels_per_meter = pixels_per_unit / get_meters_per_unit()
        power = 10.0 ** math.floor(math.log10(max_width / pixels_per_meter))
        meters = max(step * power for step in (1, 2, 5) if step == 1 or step * power * pixels_per_meter <= max_width)
        bar_width = round(meters * pixels_per_meter)
        text = f"{meters * 1000:g} mm" if unit == "m" and meters < 0.1 else f"{meters:g} {unit}"
        self.image[:18, : bar_width + measure_text_width(text) + 16] = 0
        self.image[7:10, 5 : 5 + bar_width] = 255
        self.captions.append(Caption(bar_width + 11, 4, text))

    def draw_on_sheet(self, sheet: Array, x: int, y: int) -> list[Caption]:
        """Copy this panel, with its axes and scale bar, to `x` and `y` on `sheet`. Return its offset captions.

        The report gets the label anchors, in pixels from the top left corner of `sheet`.
        """
        width, height = get_image_size(self.image)
        if self.view and width > 120:
            self.add_axes(self.view)
            if self.view.get_pixels_per_unit():
                self.add_scale_bar(self.view.get_pixels_per_unit())
        sheet[y : y + height, x : x + width] = self.image
        anchors = {name: [x + dx, len(sheet) - 1 - y - dy] for name, (dx, dy) in self.label_anchors.items()}
        self.update_report(labels=anchors)
        return [caption._replace(x=caption.x + x, y=caption.y + y) for caption in self.captions]


def compose_contact_sheet(
    panels: Sequence[SheetPanel], column_count: int, max_side: int, show_titles: bool = False
) -> str:
    """Return `panels` arranged in a grid, as a base64 PNG of at most `max_side` pixels."""
    cell_width, cell_height = np.max([get_image_size(panel.image) for panel in panels], axis=0).tolist()
    row_count = math.ceil(len(panels) / column_count)
    sheet = create_blank_image((column_count * cell_width, row_count * cell_height))
    captions = []
    for index, panel in enumerate(panels):
        left = index % column_count * cell_width
        bottom = (row_count - 1 - index // column_count) * cell_height
        width, height = get_image_size(panel.image)
        captions += panel.draw_on_sheet(sheet, left + (cell_width - width) // 2, bottom + (cell_height - height) // 2)
        if len(panels) > 1 or show_titles:
            cell = sheet[bottom : bottom + cell_height, left : left + cell_width]
            title = panel.title[: max(cell_width // 8, 4)]
            cell[-20:, : measure_text_width(title) + 12] = 0
            cell[:1] = cell[:, -1:] = 0  # the bottom and right borders
            captions.append(Caption(left + 5, bottom + cell_height - 15, title))
    return encode_image(sheet, max_side, captions)


# ---------------------------------------- Reference images and UV layouts ----------------------------------------


def load_reference_pixels(name: str) -> Array:
    """Return the pixels of the image datablock `name`, or else of the file at that path."""
    with temporary_data_scope():
        images = get_blend_data().images
        image_datablock = images.get(name) if name.isprintable() else None
        if not image_datablock:
            try:
                image_datablock = images.load(resolve_path(name))
            except RuntimeError:
                suggestions = summarize_names(find_close_matches(name, images.keys(), 3)) or "none"
                raise ToolError(
                    f"Nothing ran: `image` must be a file or the name of an image, got {quote_value(name, 300)} "
                    f"(nearest names: {suggestions})."
                ) from None
        if not image_datablock.size[0]:
            raise ToolError(f"Nothing ran: Blender cannot read `image` {quote_value(name, 300)} as an image.")
        return read_display_pixels(image_datablock)


def build_image_panel(pixels: Array, title: str, max_size: ImageSize) -> SheetPanel:
    resized = resample_image(pixels, scale_to_fit(*get_image_size(pixels), max_size))
    return SheetPanel(composite_over_background(resized), title)


def compute_background_contrast(colors: Array, is_border: Array) -> Array:
    """Return each pixel's difference from the background, a quadratic fit to the border that allows vignettes."""
    y, x = np.indices(is_border.shape) / max(is_border.shape)
    terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)
    contrast = np.zeros(is_border.shape)
    for _ in range(3):  # each iteration excludes the outliers, where the subject may touch the border
        is_inlier = is_border & (contrast <= np.quantile(contrast[is_border], 0.85))
        coefficients = np.linalg.lstsq(terms[is_inlier], colors[is_inlier], rcond=None)[0]
        contrast = abs(colors - terms @ coefficients).max(2)
    return contrast


def extract_silhouette(pixels: Array) -> Array | None:
    """Return a mask of the subject, from alpha or from contrast with a smooth background, or None without either."""
    pixels = resample_image(pixels, scale_to_fit(*get_image_size(pixels), (512, 512)))
    if (pixels[..., 3] < 0.5).mean() > 0.01:
        mask = pixels[..., 3] >= 0.5
    else:
        is_border = np.ones(pixels.shape[:2], bool)
        is_border[1:-1, 1:-1] = False
        contrast = compute_background_contrast(pixels[..., :3], is_border)
        if (contrast[is_border] < 0.08).mean() < 0.9:
            return None
        mask = contrast > 0.12
    return mask if mask.any() else None


def normalize_silhouette(mask: Array, side: int) -> Array:
    """Return `mask` cropped, scaled to 90% of `side` pixels, and centered in a square of that side."""
    (bottom, left), (top, right) = compute_point_bounds(np.argwhere(mask))
    cropped = mask[bottom : top + 1, left : right + 1]
    scale = 0.9 * side / max(cropped.shape)
    width, height = (max(round(length * scale), 1) for length in get_image_size(cropped))
    square = np.zeros((side, side), bool)
    x, y = (side - width) // 2, (side - height) // 2
    square[y : y + height, x : x + width] = resample_image(cropped, (width, height))
    return square


def compare_silhouettes(model_mask: Array, reference_mask: Array, max_size: ImageSize) -> tuple[SheetPanel, float]:
    """Return a panel that overlays the two normalized masks, and their intersection over union."""
    side = 400
    model, reference = normalize_silhouette(model_mask, side), normalize_silhouette(reference_mask, side)
    image = create_blank_image((side, side))
    image[model] = 255, 150, 40
    image[reference] = 40, 190, 255
    image[model & reference] = 200
    resized = resample_image(image, (min(max_size), min(max_size))).astype("u1")
    intersection_over_union = float((model & reference).sum() / (model | reference).sum())
    return SheetPanel(resized, "orange: model only; blue: image"), round(intersection_over_union, 3)


def build_uv_panel(objects: Sequence[Rna], max_size: ImageSize) -> SheetPanel:
    """Return the active UV layouts of `objects`, drawn over their first color texture."""
    meshes = deduplicate(obj.data for obj in objects if obj.type == "MESH" and obj.data.uv_layers.active)
    if not meshes:
        names = summarize_names(sorted(obj.name for obj in objects)) or "no objects"
        raise ToolError(f"No image was rendered: the view `uv` needs a mesh with a UV map, got {names}.")
    side = min(max_size)
    materials = [material for mesh in meshes for material in mesh.materials if material]
    nodes = [node for material in materials for node in get_rendered_nodes(material)]
    textures = [node.image for node in nodes if node.type == "TEX_IMAGE" and node.image and node.image.size[0]]
    texture = min(textures, key=lambda texture: texture.colorspace_settings.is_data, default=None)
    if texture:
        pixels = resample_image(read_display_pixels(texture), (side, side))
        image = (0.7 * composite_over_background(pixels)).astype("u1")
    else:
        image = np.full((side, side, 3), 70, "u1")
    flush_edit_mode()
    for mesh in meshes:
        with temporary_data_scope():
            readable_mesh = mesh.copy() if mesh.is_editmode else mesh  # in Edit Mode, the mesh's attributes are empty
            uvs = read_attribute_array(readable_mesh, mesh.uv_layers.active.name, "vector", "f4", 2)
            face_starts = read_property_array(readable_mesh.polygons, "loop_start", "i4")
        face_ends = np.append(face_starts[1:], len(uvs))[: len(face_starts)]
        next_corners = np.arange(1, len(uvs) + 1)
        next_corners[face_ends - 1] = face_starts
        draw_lines(image, uv_to_clip_space(np.stack([uvs, uvs[next_corners]], axis=1) * 0.998 + 0.001), LINE_COLOR)
    panel = SheetPanel(image, "uv")
    panel.update_report(view="uv", texture=texture.name if texture else None)
    return panel


# ---------------------------------------- blender_look ----------------------------------------
# One call returns one contact sheet. Its image and its measurements come from the same evaluated geometry.

MAX_PANELS = 16
ViewNames = Annotated[
    Sequence[str],
    'iso (default), front, back, left, right, top, bottom, "azimuth,elevation", camera, '
    "a camera's name, uv, viewport, window",
]
ShadingMode = Optional[Literal["solid", "material", "rendered", "wireframe", "xray", "normals", "depth"]]


class LookOptions(NamedTuple):
    named_objects: set[Object]
    targets: set[Object]  # the named objects and the members of their assemblies
    highlighted: set[Object]
    excluded: set[Object]
    isolate: bool
    shading: str | None
    section: SectionPlane | None
    show_labels: bool
    reference_pixels: Array | None

    def is_subject(self, obj: Object) -> bool:
        """Return True if `obj` is a target, or if the call has no targets."""
        return obj in self.targets or not self.targets


class FrameGeometry(NamedTuple):
    drawn: GeometryByObject
    hidden_targets: GeometryByObject


def is_possibly_wire_only(obj: Rna) -> bool:
    if obj.type == "MESH":
        return not len(obj.data.polygons) and bool(len(obj.data.edges))
    return obj.type in ("CURVES", "GREASEPENCIL") or (obj.type == "CURVE" and not obj.data.bevel_depth)


def is_wire_helper(obj: Object) -> bool:
    """Return True for a helper other than an armature, such as a Boolean operand. In a viewport it occludes nothing."""
    return is_helper_object(obj) and obj.type != "ARMATURE"


def collect_lines(lines_by_object: dict[Object, Array], objects: Iterable[Object]) -> Array:
    return np.concatenate([np.empty((0, 2, 3)), *(lines_by_object[obj] for obj in objects if obj in lines_by_object)])


def diagnose_blank_view(view: CameraView, geometries: GeometryByObject) -> str:
    """Return the likely reason why `view` of `geometries` has a uniform color."""
    bounds = compute_geometry_bounds([geometry for geometry in geometries.values() if geometry.meshes])
    bounds = bounds[np.isfinite(bounds).all((1, 2))]
    if not len(bounds):
        return "no object with geometry is visible"
    corners = view.to_clip_space(bounds[:, list(itertools.product((0, 1), repeat=3)), range(3)])
    xy, w = corners[..., :2], corners[..., 3:]
    is_beside_frustum = ((xy > w).all(1) | (xy < -w).all(1)).any(1)
    corners_ahead = corners[~is_beside_frustum & (corners[..., 3] > 0).any(1)]
    near, far = view.get_clip_range()
    if not len(corners_ahead):
        return "it points away from all visible objects"
    if (corners_ahead[..., 2] > corners_ahead[..., 3]).all():
        return f"all objects in view are beyond the camera's clip_end of {far:.4g}"
    if (corners_ahead[..., 2] < -corners_ahead[..., 3]).all():
        return f"all objects in view are nearer than the camera's clip_start of {near:.4g}"
    return "one surface fills it, or the objects in view are too small or thin to see"


class ContactSheet:
    """Renders and collects the panels and warnings of one blender_look call."""

    def __init__(self, call: CallContext, options: LookOptions, renderer: Renderer, panel_size: ImageSize) -> None:
        self.call = call
        self.options = options
        self.renderer = renderer
        self.panel_size = panel_size
        self.panels: list[SheetPanel] = []
        self.warnings: list[str] = []
        self.over_budget: set[Object] = set()  # the current frame's objects that the software rasterizer omits

    def read_frame_geometry(self, frame: int | None) -> FrameGeometry:
        options = self.options
        if options.section or self.renderer.supports_oblique_sections:
            detail = MeshDetail.APPEARANCE
        elif options.targets or options.highlighted or options.show_labels or options.reference_pixels is not None:
            detail = MeshDetail.FACES
        else:
            detail = MeshDetail.POINTS
        isolated_objects = list(options.targets | options.highlighted) if options.isolate else None
        visible = read_evaluated_geometry(self.call, isolated_objects, frame, detail)
        hidden = read_evaluated_geometry(self.call, list(options.targets - visible.keys() - options.excluded), frame)
        hidden_names = sorted(obj.name for obj, geometry in hidden.items() if geometry.meshes)
        if hidden_names:
            self.warnings.append(f"Hidden, so not drawn (`isolate` shows them): {summarize_names(hidden_names, 10)}")
        omitted = set(options.excluded)
        if options.shading != "wireframe":
            omitted |= set(filter(is_wire_helper, visible)) - options.named_objects - options.highlighted
        drawn = {obj: geometry for obj, geometry in visible.items() if obj not in omitted}
        if detail is MeshDetail.POINTS and any(map(is_possibly_wire_only, drawn)):
            # Drawing their lines needs their edges, and the faces that occlude them.
            drawn = read_evaluated_geometry(self.call, list(drawn), frame, MeshDetail.FACES)
        mesh_parents = {obj.parent for obj in drawn if obj.type == "MESH"}
        add_bone_edges(drawn, [obj for obj in drawn if obj in options.named_objects or obj not in mesh_parents], frame)
        return FrameGeometry(drawn, hidden)

    def apply_triangle_budget(self, geometries: GeometryByObject) -> GeometryByObject:
        """Return the `geometries` that fit in MAX_TRIANGLES, targets first and then by size. Warn about the others."""
        triangle_counts = {obj: geometry.count_triangles() for obj, geometry in geometries.items()}
        within_budget = {}
        total_count = 0
        for obj in sorted(geometries, key=lambda obj: (obj not in self.options.targets, triangle_counts[obj])):
            total_count += triangle_counts[obj]
            if total_count <= MAX_TRIANGLES:
                within_budget[obj] = geometries[obj]
        self.over_budget = geometries.keys() - within_budget.keys()
        if self.over_budget:
            names = summarize_names(sorted(obj.name for obj in self.over_budget), 5)
            if self.renderer.supports_oblique_sections:
                effect = "not drawn in this shading"
            else:
                effect = "not measured, labeled or tinted"
            self.warnings.append(f"Over the limit of {MAX_TRIANGLES:,} triangles in a view, so {effect}: {names}")
        return within_budget

    def build_overlay_lines(self, drawn: GeometryByObject, framing: FramingBounds) -> dict[Object, Array]:
        """Return the lines (n, 2, 3) that no renderer draws: bones, faceless curves, and named lights and cameras."""
        lines_by_object = {}
        for obj, geometry in drawn.items():
            wires = [wire for wire in geometry.meshes if len(wire.mesh.edges) and not len(wire.mesh.triangles)]
            if obj.type in ("LIGHT", "CAMERA") and obj in self.options.targets | self.options.highlighted:
                scale = float(compute_norm(framing.target_bounds[1] - framing.target_bounds[0])) / 12
                lines_by_object[obj] = build_gizmo_lines(obj, geometry.matrix, scale)
            elif wires:
                vertices, edges = build_world_edges(wires)
                lines_by_object[obj] = build_bone_lines(vertices[edges]) if obj.type == "ARMATURE" else vertices[edges]
        return lines_by_object

    def select_scene_objects(self, drawn: GeometryByObject) -> list[Object] | None:
        """Return the objects that the rendered scene must be restricted to, or None if it can contain all."""
        options = self.options
        if options.shading == "rendered":
            lights = [obj for obj in get_scene().objects if obj.type == "LIGHT"]
            return deduplicate([*drawn, *lights]) if options.isolate else None
        if self.renderer.supports_oblique_sections:
            return None
        if self.renderer.isolates_objects or options.isolate or options.excluded:
            return [obj for obj, geometry in drawn.items() if geometry.meshes or obj.type == "CAMERA"]
        return None

    @contextlib.contextmanager
    def prepare_depsgraph(self, frame: int | None, drawn: GeometryByObject) -> Iterator[Rna]:
        """Yield the depsgraph to render at `frame`: that of a scratch scene if needed, or else the user's."""
        with contextlib.ExitStack() as exit_stack:
            for obj in filter(is_wire_helper, drawn):
                patch_attributes(exit_stack, obj, display_type="TEXTURED")
            scene_objects = self.select_scene_objects(drawn)
            if self.options.shading == "rendered":
                exit_stack.callback(update_view_layer)
                for obj in self.options.excluded:
                    patch_attributes(exit_stack, obj, hide_render=True)
            depsgraph = bpy.context.evaluated_depsgraph_get()
            if self.renderer.needs_scratch_scene or scene_objects is not None or frame is not None:
                depsgraph = exit_stack.enter_context(evaluate_scene_copy(frame, scene_objects))
            yield depsgraph

    def add_frame(
        self,
        frame: int | None,
        drawn: GeometryByObject,
        views: dict[str, CameraView | Object | None],
        framing: FramingBounds,
    ) -> None:
        """Add a panel for each of `views`. One that is a camera or None depends on the frame or on the window."""
        self.over_budget = set()
        get_mesh = functools.cache(lambda: TriangleMesh.from_geometries(self.apply_triangle_budget(drawn)))
        lines_by_object = self.build_overlay_lines(drawn, framing)
        with self.prepare_depsgraph(frame, drawn) as depsgraph, contextlib.ExitStack() as exit_stack:
            resolved_views = {name: self.resolve_view(name, view, depsgraph) for name, view in views.items()}
            self.renderer.prepare_scene(depsgraph, exit_stack)
            for name, view in resolved_views.items():
                self.call.raise_if_cancelled()
                if name == "uv":
                    self.panels.append(build_uv_panel(list(self.options.targets or drawn), self.panel_size))
                    continue
                if view:
                    image, exposure = self.render_image(name, view, depsgraph, get_mesh)
                else:
                    image, exposure = capture_window(self.panel_size), None
                panel = SheetPanel(image, name if frame is None else f"{name}, frame {frame}", view)
                panel.update_report(view=name, frame=frame, exposure=exposure)
                self.panels.append(panel)
                if view:
                    self.annotate_panel(panel, view, get_mesh, lines_by_object)
                    self.warn_if_blank(panel, view, drawn)

    def resolve_view(self, name: str, view: CameraView | Object | None, depsgraph: Rna) -> CameraView | None:
        if isinstance(view, CameraView):
            return view
        if view or name == "camera":
            return build_camera_view(view or depsgraph.scene.camera, depsgraph, self.panel_size)
        return build_viewport_view(self.panel_size) if name == "viewport" else None

    def render_image(
        self, name: str, view: CameraView, depsgraph: Rna, get_mesh: Callable[[], TriangleMesh]
    ) -> tuple[Array, Json | None]:
        """Return the image of `view`, and its exposure if it was rendered with the scene's own settings."""
        section = self.options.section
        renderer = self.renderer
        if name == "viewport" and isinstance(renderer, OffScreenRenderer):
            renderer = OffScreenRenderer(renderer.shading, use_user_settings=True)
        if section and renderer.supports_oblique_sections and self.options.shading != "wireframe":
            sliced_mesh = get_mesh().slice_by_plane(section, view.get_viewer_side(section)).sliced_mesh
            output = renderer.render_view(view, depsgraph, lambda: sliced_mesh)
        elif section and view.is_facing(section):
            output = renderer.render_view(view.align_near_plane(section), depsgraph, get_mesh)
        else:
            output = renderer.render_view(view, depsgraph, get_mesh)
        if output.dtype == "u1":
            return output, None
        exposure = None
        if self.options.shading == "rendered":
            exposure = measure_exposure(output)
            self.warnings += diagnose_lighting(depsgraph.scene, exposure)
        return composite_over_background(output), exposure

    def annotate_panel(
        self,
        panel: SheetPanel,
        view: CameraView,
        get_mesh: Callable[[], TriangleMesh],
        lines_by_object: dict[Object, Array],
    ) -> None:
        options = self.options

        @functools.cache
        def get_visibility() -> VisibilityBuffer:
            return VisibilityBuffer(get_mesh(), options.section, view, self.call.raise_if_cancelled)

        cross_section = get_visibility().cross_section if options.section else None
        if cross_section:
            panel.draw_cross_section(cross_section, get_mesh())
            if not len(cross_section.outline) and not self.over_budget:
                self.warnings.append("The `section` plane cuts nothing.")
        if lines_by_object and (options.shading != "rendered" or options.named_objects & lines_by_object.keys()):
            always_in_front = [obj for obj in lines_by_object if obj.type in ("ARMATURE", "LIGHT", "CAMERA")]
            panel.draw_world_lines(collect_lines(lines_by_object, always_in_front))
            depth_tested = lines_by_object.keys() - always_in_front
            if not self.renderer.supports_oblique_sections:  # Blender has already drawn Grease Pencil strokes
                depth_tested = {obj for obj in depth_tested if obj.type != "GREASEPENCIL"}
            if depth_tested:
                depth_buffer, _ = get_visibility().rasterize_ids(view.size)
                panel.draw_world_lines(collect_lines(lines_by_object, depth_tested), depth_buffer)
        if options.highlighted:
            lines = collect_lines(lines_by_object, options.highlighted)
            is_covered, occluder_ids = get_visibility().compute_coverage(options.highlighted, view.size, view, lines)
            is_transparent = options.shading in ("wireframe", "xray")
            panel.draw_highlight(is_covered if is_transparent else is_covered & (occluder_ids < 0))
        if options.targets:
            lines = collect_lines(lines_by_object, options.targets)
            panel.update_report(**self.measure_visibility(get_visibility(), lines))
        if options.show_labels:
            self.label_objects(panel, get_visibility(), lines_by_object)
        if options.reference_pixels is not None:
            self.compare_with_reference(panel, get_visibility(), options.reference_pixels)

    def measure_visibility(self, visibility: VisibilityBuffer, lines: Array) -> Json:
        if self.over_budget & self.options.targets:
            return {}
        report = visibility.measure_visibility(self.options.targets, lines)
        if self.over_budget and report["visible"]:  # an omitted object may occlude the targets
            report["visible_at_most"] = report.pop("visible")
        return report

    def get_foreground_objects(self, mesh: TriangleMesh) -> set[Object]:
        """Return the targets, or else all objects of `mesh` except the ground and backdrops."""
        if self.options.targets:
            return self.options.targets
        all_bounds = compute_geometry_bounds(list(mesh.geometries.values()))
        foreground = {bounds.tobytes() for bounds in exclude_backdrop_bounds(list(mesh.geometries.items()), all_bounds)}
        return {obj for obj, bounds in zip(mesh.objects, all_bounds) if bounds.tobytes() in foreground}

    def label_objects(
        self, panel: SheetPanel, visibility: VisibilityBuffer, lines_by_object: dict[Object, Array]
    ) -> None:
        size = scale_to_fit(*visibility.view.size, (192, 192))
        _, object_ids = visibility.rasterize_ids(size)
        objects = visibility.mesh.objects
        for obj in lines_by_object.keys() & set(objects):
            for x, y, _ in rasterize_lines(visibility.view.to_clip_space(lines_by_object[obj]), size):
                object_ids[y, x] = np.where(object_ids[y, x] < 0, objects.index(obj), object_ids[y, x])
        names = {index: obj.name_full for index, obj in enumerate(objects) if self.options.is_subject(obj)}
        foreground = self.get_foreground_objects(visibility.mesh)
        is_foreground = np.array([*(obj in foreground for obj in objects), False])  # the last is for the id -1
        panel.add_labels(object_ids, names, is_foreground[object_ids])

    def compare_with_reference(self, panel: SheetPanel, visibility: VisibilityBuffer, reference_pixels: Array) -> None:
        self.panels.append(build_image_panel(reference_pixels, "image", self.panel_size))
        size = scale_to_fit(*visibility.view.size, (512, 512))
        _, object_ids = visibility.rasterize_ids(size, objects=self.get_foreground_objects(visibility.mesh))
        model_mask = object_ids >= 0
        reference_mask = extract_silhouette(reference_pixels)
        if any(map(self.options.is_subject, self.over_budget)):
            self.warnings.append("There is no `match`: the subject has too many triangles.")
        elif reference_mask is None:
            self.warnings.append("There is no `match`: the image has neither alpha nor a plain background.")
        elif model_mask.any():
            overlay_panel, match = compare_silhouettes(model_mask, reference_mask, self.panel_size)
            panel.update_report(match=match)
            self.panels.append(overlay_panel)

    def warn_if_blank(self, panel: SheetPanel, view: CameraView, drawn: GeometryByObject) -> None:
        channels = panel.image[::2, ::2].reshape(-1, 3).T
        is_uniform = np.ptp(channels, axis=1).max() <= 6
        # These two causes already have their own warnings.
        is_unlit = "exposure" in panel.report and panel.report["exposure"]["black"] > 0.95
        is_incomplete = self.over_budget and self.renderer.supports_oblique_sections
        if is_uniform and not is_unlit and not is_incomplete:
            self.warnings.append(f"The view {panel.title!r} is blank: {diagnose_blank_view(view, drawn)}.")


def resolve_view_names(views: Sequence[str]) -> dict[str, Object | None]:
    """Map each view's normalized name to the camera of that name, or to None."""
    if not views:
        return {}
    cameras = {obj.name: obj for obj in get_blend_data().objects if obj.type == "CAMERA"}
    return {name if name in cameras else name.strip().lower(): cameras.get(name) for name in views}


def sample_frames(frames: Sequence[int], max_count: int) -> list[int]:
    if len(frames) <= max_count:
        return list(frames)
    return [frames[index] for index in np.linspace(0, len(frames) - 1, max_count).round().astype(int)]


def compute_sheet_layout(
    view_names: Sequence[str], frame_count: int, panels_per_view: int, size: int
) -> tuple[int, int, ImageSize]:
    """Return the column count, the sheet's longest side, and the panel size. A `size` of 0 selects the default."""
    panel_count = len(view_names) * frame_count * panels_per_view
    if panels_per_view > 1:
        column_count = panels_per_view
    elif frame_count > 1 and 1 < len(view_names) <= 4:
        column_count = len(view_names)
    else:
        column_count = math.ceil(math.sqrt(panel_count))
    size = size or (768 if panel_count == 1 else 1152)
    has_own_aspect_ratio = view_names[0] not in (*VIEW_ANGLES, "eye") and "," not in view_names[0]
    if panel_count == 1 and has_own_aspect_ratio:
        return column_count, size, (size, size)
    width = min(size // column_count, size * 4 // (3 * math.ceil(panel_count / column_count)))
    return column_count, size, (max(width, 8), max(width * 3 // 4, 8))


def validate_view_names(view_names: Sequence[str], panels_per_view: int) -> None:
    if len(view_names) * panels_per_view > MAX_PANELS:
        raise ToolError(
            f"Nothing ran: `views` must have at most {MAX_PANELS // panels_per_view} entries, got {len(view_names)}. "
            f"A sheet has at most {MAX_PANELS} panels, and each view needs {panels_per_view}."
        )
    for name in ("viewport", "window"):
        if bpy.app.background and name in view_names:
            raise ToolError(
                f"Nothing ran: `views` has {name!r}, but this Blender has no window. "
                "Use another view, such as iso or camera."
            )


@tool(7, "Look at the scene")
def blender_look(
    call: CallContext,
    *,
    objects: Annotated[Sequence[str], "What to frame: names or globs. Default: all visible objects"] = (),
    collections: CollectionPatterns = (),
    views: ViewNames = (),
    isolate: Annotated[bool, "Show only the targets, even hidden ones"] = False,
    hide: Annotated[Sequence[str], "Objects to exclude"] = (),
    highlight: Annotated[Sequence[str], "Objects to tint magenta"] = (),
    section: Annotated[str, 'Cut away the near side of a plane: "z=1.2" with view top is a floor plan'] = "",
    labels: Annotated[bool, "Label visible objects by name"] = False,
    shading: Annotated[ShadingMode, "Default: solid. material shows textures; rendered also the scene's lights"] = None,
    light: Annotated[str, 'One light from "azimuth,elevation"'] = "",
    eye: Annotated[Sequence[float], "[x, y, z] of a perspective view"] = (),
    target: Annotated[Sequence[float], "What eye looks at. Default: the targets"] = (),
    lens: Annotated[float, "mm"] = 35,
    image: Annotated[
        str, "Image file or datablock. Alone it is shown; with a view it is compared, giving `match`"
    ] = "",
    frames: FrameRanges = (),
    size: Annotated[int, "The image's long side: 64 to 1500 px. Default 768, or 1152 for a sheet"] = 0,
) -> ToolResult:
    """Render a quick preview image, framed on the targets. Several views or frames make one captioned sheet (16 at
    most). For named targets each view gives the fraction `visible`, the `blockers` in front of them, and the fraction
    `out_of_frame`. Front looks along +Y; azimuth 90 is right. The scene is not modified."""
    if size:
        check_range("size", size, 64, 1500, "pixels")
    check_range("lens", lens, 1, 5000, "mm")
    if target and not eye:
        raise ToolError(f"Nothing ran: `target` needs `eye`, got target {quote_value(target)} without it.")
    reference_pixels = load_reference_pixels(image) if image else None
    if reference_pixels is not None and not (views or eye or objects or collections):
        size = size or 768
        panel = build_image_panel(reference_pixels, image, (size, size))
        fields = {"image": {"size": get_image_size(reference_pixels)}}
        return ToolResult(fields, compose_contact_sheet([panel], 1, size))

    named_objects = resolve_objects(objects, collections)
    section_plane = SectionPlane.parse(section) if section else None
    options = LookOptions(
        named_objects=set(named_objects),
        targets=set(get_assembly_members(named_objects)),
        highlighted=set(get_assembly_members(resolve_datablocks(highlight, "objects"))),
        excluded=set(get_assembly_members(resolve_datablocks(hide, "objects"))),
        isolate=isolate,
        shading=shading,
        section=section_plane,
        show_labels=labels,
        reference_pixels=reference_pixels,
    )
    cameras = resolve_view_names(views)
    if eye:
        cameras["eye"] = None
    default_view = ("right", "front", "top")[section_plane.axis] if section_plane else "iso"
    view_names = list(cameras) or [default_view]
    panels_per_view = 1 if reference_pixels is None else 3
    validate_view_names(view_names, panels_per_view)
    if collections and not named_objects:
        raise ToolError(f"Nothing ran: `collections` must contain an object, but {quote_value(collections)} has none.")
    if isolate and not named_objects:
        raise ToolError("Nothing ran: `isolate` is true, but there are no targets. Name `objects` or `collections`.")
    max_frame_count = MAX_PANELS // (len(view_names) * panels_per_view)
    frame_numbers = sample_frames(parse_frame_ranges(frames, 1_000_000), max_frame_count)
    if needs_simulation(frame_numbers):
        return run_in_simulation_worker(call, frame_numbers)

    orthographic_names = [name for name in view_names if not cameras.get(name) and name not in (*SPECIAL_VIEWS, "eye")]
    has_oblique_section = section_plane is not None and not all(
        name in orthographic_names and section_plane.is_perpendicular_to(parse_view_rotation(name))
        for name in view_names
    )
    light_rotation = parse_view_rotation(light.strip().lower(), "light") if light else None
    renderer, warnings = choose_renderer(shading, light_rotation, has_oblique_section, call.raise_if_cancelled)
    column_count, size, panel_size = compute_sheet_layout(view_names, len(frame_numbers) or 1, panels_per_view, size)
    sheet = ContactSheet(call, options, renderer, panel_size)
    with contextlib.ExitStack() as exit_stack:
        uses_viewport_colors = shading in (None, "solid", "xray") and not renderer.supports_oblique_sections
        if uses_viewport_colors and set(view_names) - {"viewport", "window"}:
            override_viewport_colors(exit_stack)
        drawn_frames: Sequence[int | None] = frame_numbers or [None]
        geometry_by_frame = {frame: sheet.read_frame_geometry(frame) for frame in drawn_frames}
        all_geometries = [
            item for drawn, hidden in geometry_by_frame.values() for item in (*drawn.items(), *hidden.items())
        ]
        framing = compute_framing(all_geometries, options.targets)
        fixed_views = build_orthographic_views(orthographic_names, framing, panel_size)
        if eye:
            target_point = validate_point(target, "target") if target else framing.target_bounds.mean(0)
            eye_point = validate_point(eye, "eye")
            fixed_views["eye"] = build_perspective_view(eye_point, target_point, lens, framing, panel_size)
        views_by_name = {name: fixed_views.get(name) or cameras.get(name) for name in view_names}
        for frame, (drawn, _) in geometry_by_frame.items():
            sheet.add_frame(frame, drawn, views_by_name, framing)
    encoded_image = compose_contact_sheet(sheet.panels, min(column_count, len(sheet.panels)), size)
    reports = [panel.report for panel in sheet.panels if panel.report]
    return ToolResult({"views": reports}, encoded_image, warnings + sheet.warnings)


# ======================================== Diagnostics ========================================
# `blender_api`, and the hints that follow a script error. Both introspect the running Blender, and neither executes
# client code: an expression is resolved by attribute and item access alone.

# ---------------------------------------- Path expressions ----------------------------------------

TRUSTED_MODULE_PREFIXES = ("builtins", "bpy", "_bpy", "bmesh", "mathutils")


class GuardedOperator:
    """A proxy for the operator `wrapped` that routes calls through `guard`, and forwards all other attribute access."""

    def __init__(self, wrapped: Rna, guard: Callable[..., Any]) -> None:
        self.wrapped = wrapped
        self.guard = guard

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.guard(self.wrapped, *args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        return super().__getattribute__(name) if name in ("wrapped", "guard") else getattr(self.wrapped, name)

    def __repr__(self) -> str:
        return repr(self.wrapped)


def resolve_path_expression(node: ast.AST, variables: Json) -> Any:
    """Return the value of a path such as `mesh.vertices[i].co`, whose names are looked up in `variables`.

    Raise LookupError if the path does not resolve, or if resolving it could execute client code.
    """
    if isinstance(node, ast.Name):
        return variables[node.id]
    with contextlib.suppress(ValueError):  # `node` is not a literal
        return ast.literal_eval(node)
    call = node if isinstance(node, ast.Call) else None
    accessor = call.func if call else node
    if not isinstance(accessor, (ast.Attribute, ast.Subscript)):
        raise LookupError
    owner = resolve_path_expression(accessor.value, variables)
    is_blender_value = isinstance(owner, (bpy.types.bpy_struct, type, GuardedOperator))
    if not is_blender_value and not type(owner).__module__.startswith(TRUSTED_MODULE_PREFIXES):
        raise LookupError
    try:
        return resolve_path_step(owner, accessor, call, variables)
    except (AttributeError, TypeError, ReferenceError):
        raise LookupError from None


def resolve_path_step(
    owner: Any, accessor: ast.Attribute | ast.Subscript, call: ast.Call | None, variables: Json
) -> Any:
    """Apply `accessor` to `owner`. The only method calls that resolve are `get` and `new`."""
    if isinstance(accessor, ast.Subscript):
        if call:
            raise LookupError
        return owner[resolve_path_expression(accessor.slice, variables)]
    if call and accessor.attr == "get":
        return owner.get(resolve_path_expression(call.args[0], variables))
    if call and accessor.attr == "new":  # the call has already run, so find the item that it created
        key = resolve_path_expression(call.args[0], variables) if call.args else None
        matches = [item for item in owner if key in (getattr(item, "name", key), getattr(item, "bl_idname", None))]
        return matches[-1]
    if call or accessor.attr.startswith("_"):
        raise LookupError
    return getattr(owner, accessor.attr)


# ---------------------------------------- API descriptions ----------------------------------------


def get_rna_members(value: Any, category: str = "properties") -> Rna:
    """Return the RNA "properties" or "functions" of a struct or type, or an empty mapping for any other `value`."""
    return getattr(getattr(value, "bl_rna", None), category, {})


def is_rna_collection(value: object) -> bool:
    return type(value).__name__.startswith("bpy_prop_collection")


def list_public_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("_")]


def list_operator_names() -> list[str]:
    return [f"{module}.{name}" for module in dir(bpy.ops) for name in dir(getattr(bpy.ops, module))]


def get_operator(name: str) -> Rna:
    return functools.reduce(getattr, name.split("."), bpy.ops)


def is_operator(name: str) -> bool:
    module, _, function_name = name.partition(".")
    return module.isidentifier() and module in dir(bpy.ops) and function_name in dir(getattr(bpy.ops, module))


def list_enum_values(prop: Rna, owner: Rna) -> list[str]:
    """Return the identifiers that the enum `prop` accepts on `owner`, or its static items if `owner` is None."""
    if owner is not None and not prop.is_readonly and not prop.is_enum_flag:
        try:  # Blender lists items that depend on the scene only in the error for an invalid value
            setattr(owner, prop.identifier, "\x01")
        except (TypeError, AttributeError) as error:
            values = re.findall(r"'([^']*)'", str(error).partition(" not found in ")[2])
            if values:
                return values
    return [item.identifier for item in prop.enum_items]


def format_property_type(prop: Rna, owner: Rna) -> str:
    if prop.type == "POINTER":
        return str(prop.fixed_type.identifier)
    if prop.type == "COLLECTION":
        return f"collection of {prop.fixed_type.identifier}"
    if prop.type == "ENUM":
        prefix = "set of" if prop.is_enum_flag else "enum"
        return f"{prefix} {'|'.join(list_enum_values(prop, owner))}"
    text = str(prop.type.lower())
    if getattr(prop, "is_array", False):
        text += f"[{prop.array_length or ''}]"
    if prop.type in ("INT", "FLOAT") and (prop.hard_min > -1e9 or prop.hard_max < 1e9):
        text += " " + "..".join(f"{limit:g}" if abs(limit) < 1e9 else "" for limit in (prop.hard_min, prop.hard_max))
    return text


def format_property(prop: Rna, owner: Rna = None) -> str:
    """Return the type, value and description of `prop`. The value is that on `owner`, or else the default."""
    text = format_property_type(prop, owner)
    if prop.unit == "ROTATION":
        text += " radians"
    if prop.is_readonly:
        text += " read-only"
    if prop.type != "COLLECTION" and (owner is not None or prop.type != "POINTER"):
        label = "default" if owner is None else "now"
        value = get_property_default(prop) if owner is None else getattr(owner, prop.identifier, None)
        text += f", {label} {truncate_middle(to_compact_json(summarize_value(value)), 120)}"
    return f"{text}. {truncate_middle(prop.description or prop.name, 240)}"


def describe_rna_properties(rna: Rna, owner: Rna = None) -> dict[str, str]:
    """Return a description of each property of `rna` by identifier, with the inherited ones last."""
    properties = [prop for prop in rna.properties if not prop.identifier.startswith(("rna_type", "bl_"))]
    properties.sort(key=lambda prop: bool(rna.base) and prop.identifier in rna.base.properties)
    return {prop.identifier: format_property(prop, owner) for prop in properties}


def format_rna_signature(function: Rna) -> str:
    """Return `name(required, optional=)` for an RNA `function`."""
    inputs = [parameter for parameter in function.parameters if not parameter.is_output]
    names = [parameter.identifier if parameter.is_required else f"{parameter.identifier}=" for parameter in inputs]
    return f"{function.identifier}({', '.join(names)})"


def describe_rna_function(function: Rna) -> Json:
    parameters = {}
    for parameter in function.parameters:
        label = f"{parameter.identifier} (returned)" if parameter.is_output else parameter.identifier
        parameters[label] = format_property(parameter)
    return omit_empty(function=format_rna_signature(function), description=function.description, parameters=parameters)


def describe_operator(bpy_operator: Rna) -> Json:
    if not hasattr(bpy_operator, "get_rna_type"):
        return {"description": "The add-on blocks this operator.", "can_run_now": False}
    with override_window_context(use_viewport=True):
        rna = bpy_operator.get_rna_type()
        return omit_empty(
            description=rna.description, can_run_now=bpy_operator.poll(), arguments=describe_rna_properties(rna)
        )


def format_node_socket(node_socket: Rna) -> str:
    text = f"{node_socket.name}: {node_socket.type}"
    if hasattr(node_socket, "default_value"):
        text += f" = {to_compact_json(summarize_value(node_socket.default_value))}"
    return text if node_socket.enabled else f"{text} (disabled with these settings)"


def describe_node_interface(rna: Rna, node: Rna) -> Json:
    """Return the sockets of `node`, and the properties of its type `rna` that not every node has."""
    common_properties = get_rna_members(bpy.types.Node)
    properties = describe_rna_properties(rna, node)
    return omit_empty(
        inputs=list(map(format_node_socket, node.inputs)),
        outputs=list(map(format_node_socket, node.outputs)),
        properties={name: text for name, text in properties.items() if name not in common_properties},
    )


def describe_api_value(value: Any, truncator: ResponseTruncator) -> Json:
    """Describe an RNA struct, collection or type by its RNA, and any other `value` by its docstring and members."""
    rna: Rna = getattr(value, "bl_rna", None)
    keys = truncator.take_first(value.keys(), 100, "keys") if is_rna_collection(value) else None
    if type(rna).__module__.partition(".")[0] == "builtins":  # `bl_rna` is missing, or is only a descriptor
        is_method = type(value).__name__.endswith("method")
        members = [] if is_method else list_public_names(dir(value))
        return omit_empty(doc=truncate_middle((value.__doc__ or "").strip(), 6000), members=members, keys=keys)
    instance = value if isinstance(value, bpy.types.bpy_struct) else None
    base_name = rna.base.identifier if rna.base else None
    fields = omit_empty(type=rna.identifier, base=base_name, description=rna.description, keys=keys)
    is_node = "inputs" in rna.properties and "bl_width_max" in rna.properties
    if is_node:
        with create_temporary_node(rna.identifier) as temporary_node:
            if node := instance or temporary_node:
                return fields | describe_node_interface(rna, node)
    functions = {format_rna_signature(function): function.description for function in rna.functions}
    value_type = value if isinstance(value, type) else type(value)
    python_members = [
        name for name in list_public_names(vars(value_type)) if name != "bl_rna" and name not in rna.functions
    ]
    properties = describe_rna_properties(rna, instance)
    return fields | omit_empty(properties=properties, functions=functions, also=python_members)


def build_api_namespace(query: str) -> Json:
    """Return the names with which the path `query` may start."""
    namespace = {**vars(mathutils), "bpy": bpy, "bmesh": bmesh, "mathutils": mathutils, "context": bpy.context}
    namespace |= {name: module for name, module in sys.modules.items() if name in get_preferences().addons}
    namespace["bpy_extras"] = importlib.import_module("bpy_extras")
    for name in namespace["bpy_extras"].__all__:  # the package does not import its submodules
        importlib.import_module(f"bpy_extras.{name}")
    root_name = re.split(r"\W", query)[0]
    if hasattr(bpy.types, root_name):
        namespace[root_name] = getattr(bpy.types, root_name)
    return namespace


def describe_api_path(query: str, truncator: ResponseTruncator) -> Json:
    """Describe the function, property or value at the path `query`. Raise LookupError if there is none."""
    namespace = build_api_namespace(query)
    node = ast.parse(query, mode="eval").body
    if isinstance(node, ast.Attribute):
        owner = resolve_path_expression(node.value, namespace)
        if function := get_rna_members(owner, "functions").get(node.attr):
            return describe_rna_function(function)
        if prop := get_rna_members(owner).get(node.attr):
            instance = owner if isinstance(owner, bpy.types.bpy_struct) else None
            value = getattr(instance, node.attr, None)
            has_members = value is not None and prop.type in ("POINTER", "COLLECTION")
            member_fields = describe_api_value(value, truncator) if has_members else {}
            return {"property": format_property(prop, instance)} | member_fields
    value = resolve_path_expression(node, namespace)
    is_app_setting = query.startswith("bpy.app.") and isinstance(value, (str, int, float, tuple))
    if value is None or is_app_setting:
        return {"value": to_json_value(value)}
    return describe_api_value(value, truncator)


# ---------------------------------------- API search ----------------------------------------

API_STOP_WORDS = {"bpy", "ops", "type", "a", "the", "to"}
MAX_API_QUERY_CHARS = 300


class ApiEntry(NamedTuple):
    name: str
    description: str
    weight: float  # the ranking bonus: 1 for operators, types and add-ons, and less for members


def iterate_rna_type_entries() -> Iterator[ApiEntry]:
    """Yield each RNA type other than user interface and theme types, and the members that it does not inherit."""
    ui_types = (bpy.types.Operator, bpy.types.Panel, bpy.types.Menu, bpy.types.Header, bpy.types.OperatorProperties)
    for type_name in dir(bpy.types):
        rna_class = getattr(bpy.types, type_name)
        if not hasattr(rna_class, "bl_rna") or issubclass(rna_class, ui_types) or type_name.startswith("Theme"):
            continue
        rna = rna_class.bl_rna
        inherited_names = {*rna.base.properties.keys(), *rna.base.functions.keys()} if rna.base else {"rna_type"}
        yield ApiEntry(f"bpy.types.{type_name}", f"{rna.name}. {rna.description}", 1)
        for member_name, member in (*rna.properties.items(), *rna.functions.items()):
            if member_name not in inherited_names:
                label = getattr(member, "name", "Function")
                yield ApiEntry(f"bpy.types.{type_name}.{member_name}", f"{label}. {member.description}", 0)


def iterate_api_entries() -> Iterator[ApiEntry]:
    for name in list_operator_names():
        bpy_operator = get_operator(name)
        if hasattr(bpy_operator, "get_rna_type"):  # the add-on hides the operators that it blocks
            yield ApiEntry(f"bpy.ops.{name}", bpy_operator.get_rna_type().description, 1)
    yield from iterate_rna_type_entries()
    mathutils_names = ("Vector", "Matrix", "Euler", "Quaternion", "Color", "geometry", "noise")
    namespaces = {f"bmesh.{name}": getattr(bmesh, name) for name in ("ops", "utils")}
    namespaces |= {f"mathutils.{name}": getattr(mathutils, name) for name in mathutils_names}
    for prefix, namespace in namespaces.items():
        for name in list_public_names(dir(namespace)):
            docstring = getattr(namespace, name).__doc__ or ""
            yield ApiEntry(f"{prefix}.{name}", " ".join(docstring.split())[:160], 0.5)
    for name in get_preferences().addons.keys():
        yield ApiEntry(name, "An enabled add-on", 1)


@functools.lru_cache(maxsize=1)
def build_api_index(*_cache_key: object) -> tuple[list[ApiEntry], list[str]]:
    """Return all entries and the lowercase search text of each. A different `_cache_key` rebuilds the index."""
    entries = list(iterate_api_entries())
    return entries, [f"{entry.name} {entry.description}".lower() for entry in entries]


def split_identifier(name: str) -> list[str]:
    """Return the lowercase words of a snake_case or CamelCase `name`."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def search_api(query: str) -> dict[str, str]:
    """Return the descriptions of the 15 best matches for `query`, by name.

    A word scores by its inverse document frequency, and higher in a name than in a description. The top 300 entries are
    then reranked in favor of whole-word matches and short names.
    """
    entries, texts = build_api_index(len(bpy.types.Operator.__subclasses__()), *get_preferences().addons.keys())
    singular_words = {re.sub(r"(?<=\w{3}[^s])s$", "", word) for word in split_identifier(query)[:10]}
    scores: dict[int, float] = defaultdict(float)
    word_weights = {}
    for word in singular_words - API_STOP_WORDS:
        matching_indices = [index for index, text in enumerate(texts) if word in text]
        word_weights[word] = math.log(2 + len(entries) / (1 + len(matching_indices)))
        for index in matching_indices:
            name_factor = 1.5 if word in entries[index].name.lower() else 1
            scores[index] += word_weights[word] * name_factor + entries[index].weight

    def compute_final_score(index: int) -> float:
        entry = entries[index]
        label = entry.description.partition(". ")[0][:30]
        entry_words = {*split_identifier(entry.name.rpartition(".")[2]), *split_identifier(label)}
        whole_word_score = sum(
            weight for word, weight in word_weights.items() if word in entry_words or word + "s" in entry_words
        )
        return scores[index] + whole_word_score + 3 * entry.weight - 0.08 * len(entry.name)

    candidates = heapq.nlargest(300, scores, key=scores.__getitem__)
    best_indices = heapq.nlargest(15, candidates, key=compute_final_score)
    return {entries[index].name: truncate_middle(entries[index].description, 200) for index in best_indices}


@tool(10, "Query Blender's API", truncation_hint="Query one member, such as Object.location.")
def blender_api(call: CallContext, *, query: str) -> ToolResult:
    """Query the running Blender instead of guessing. Pass an operator (mesh.bevel), a type or node type
    (ShaderNodeTexNoise), a live path (bpy.context.scene.eevee), a bmesh.ops or mathutils name, or search keywords.
    Returns arguments, enum values, ranges, current values and sockets."""
    query = query.strip().removesuffix("()")
    if not 0 < len(query) <= MAX_API_QUERY_CHARS:
        raise ToolError(
            f"Nothing ran: `query` must be a name such as mesh.bevel, or keywords, of 1 to {MAX_API_QUERY_CHARS} "
            f"characters, got {len(query)} characters."
        )
    operator_name = query.removeprefix("bpy.ops.").lower().replace("_ot_", ".")
    if is_operator(operator_name):
        return ToolResult({"name": f"bpy.ops.{operator_name}", **describe_operator(get_operator(operator_name))})
    if not re.match(r"bpy\.ops\.\w+\.", query):  # under bpy.ops every name resolves, even that of no operator
        with contextlib.suppress(LookupError, SyntaxError, ValueError):  # not a valid path, so search for it
            return ToolResult({"name": query, **describe_api_path(query, call.truncator)})
    note = f"This Blender has no {query}." if re.fullmatch(r"\S+\.\S+", query) else ""
    return ToolResult({"hits": search_api(query)} | omit_empty(note=note))


# ---------------------------------------- Error hints ----------------------------------------
# Runtime hints are derived from the values in the failed frame. Migration hints are fixed texts for the API changes
# that those values cannot explain.

# Each entry is a regular expression for "<owner type> <error type>: <message>", followed by its indented hint.
API_MIGRATION_HINTS = r"""
'Action' .* '(fcurves|groups|id_root)'
    F-curves belong to a slot's channelbag: from bpy_extras import anim_utils; ad = obj.animation_data;
    anim_utils.action_get_channelbag_for_slot(ad.action, ad.action_slot).fcurves
'Mesh' .* '(use_auto_smooth|auto_smooth_angle)'|keyword "(use_auto_smooth|auto_smooth_angle)"
    Call mesh.shade_smooth(), then mesh.set_sharp_from_angle(angle=radians); or bpy.ops.object.shade_auto_smooth().
'Mesh' .* '(calc|create|free)_normals
    Normals are computed on demand: drop the call, or use mesh.update(). Read mesh.corner_normals.
'Scene' .* 'node_tree'
    Set scene.compositing_node_group = bpy.data.node_groups.new(name, 'CompositorNodeTree').
'Mesh' .* '(faces|tessfaces|calc_tessface|uv_textures)'
    Faces are mesh.polygons (triangles: mesh.loop_triangles), and UV maps are mesh.uv_layers.
'Mesh(Edge|Vertex)?' .* '(\w*crease\w*|\w*bevel_weight|\w*edge_bevel|\w*vertex_bevel)'
    These are attributes: mesh.attributes.new('crease_edge', 'FLOAT', 'EDGE'); also crease_vert, bevel_weight_edge and
    bevel_weight_vert.
'BMLayerAccess\w+' .* '(crease|bevel_weight)'
    Use bm.edges.layers.float.new('crease_edge') or 'bevel_weight_edge'.
'(Object|Mesh)' .* 'face_maps'
    Face maps were removed: use mesh.attributes.new(name, 'INT', 'FACE').
'Scene' .* 'update'|^Scene .*attribute "(link|unlink|active)"|'bpy_prop_collection' .* 'active'$
    Use scene.collection.objects.link(obj), context.view_layer.objects.active and context.view_layer.update().
'Scene' .* 'grease_pencil'
    It is called scene.annotation.
'Scene' .* 'cursor_location'
    It is scene.cursor.location.
'(Scene|Object)' .* 'layers'|keyword "layers"|'BlendData' .* 'groups'|'Object' .* '(dupli_\w+|users_group)'
    Layers and groups are collections: bpy.data.collections, obj.users_collection, obj.instance_type and
    obj.instance_collection.
'RenderSettings' .* 'layers'
    They are scene.view_layers.
'RenderSettings' .* 'alpha_mode'
    Set scene.render.film_transparent = True.
'RenderSettings' .* 'tile_[xy]'
    Set scene.cycles.tile_size.
'Object' .* '(select|hide)'$
    Call obj.select_set(True) and obj.select_get(), or obj.hide_set(True) and obj.hide_get().
'Object' .* 'cycles_visibility'
    Set obj.visible_camera, visible_shadow, visible_diffuse or visible_glossy.
'Object' .* 'proxy|object\.proxy_make
    Proxies are library overrides: bpy.ops.object.make_override_library() or obj.override_create().
'Object' .* 'draw_type'|'Object' .* 'show_x_ray'
    They are obj.display_type and obj.show_in_front.
'Context' .* 'user_preferences'
    It is bpy.context.preferences.
'BlendData' .* 'lamps'|object\.lamp_add
    Lamps are lights: bpy.data.lights, bpy.ops.object.light_add.
'World' .* '(horizon|zenith)_color'
    Set the Color input of the Background node in world.node_tree.
'Material' .* '(texture_slots|use_transparency|alpha|emit|diffuse_intensity|use_shadeless)'
    Set it on the Principled BSDF in material.node_tree: Alpha, Emission Strength, or a linked ShaderNodeTexImage.
Element-wise multiplication
    The product of matrices, quaternions and vectors is written with @.
'SceneEEVEE' .* '(use_)?bloom
    Bloom is a compositor node: CompositorNodeGlare, with inputs['Type'].default_value = 'Bloom'.
'SceneEEVEE' .* '(use_)?(ssr|gtao)
    Set scene.eevee.use_raytracing = True for reflections and occlusion.
'SceneEEVEE' .* '(shadow_cube_size|shadow_cascade_size|use_soft_shadows)'|Light' .* '(use_)?contact_shadow
    Shadows are set by scene.eevee.shadow_resolution_scale, shadow_ray_count and light.use_shadow_jitter.
'Material' .* 'shadow_method'
    Use material.use_transparent_shadow, or object.visible_shadow = False for no shadow.
NodeTree' .* '(in|out)puts'
    Use tree.interface.new_socket(name, in_out='INPUT' or 'OUTPUT', socket_type='NodeSocketFloat').
'Bone' .* 'select
    Selection is on the pose bone: obj.pose.bones[name].select (in Edit Mode, on edit_bones).
'(Armature|Bone|EditBone)' .* 'layers'|'Pose(Bone)?' .* 'bone_group
    Use bone collections: armature.collections.new(name).assign(bone), and bone.color.
'SequenceEditor' .* 'sequences
    They are called strips and strips_all.
new_effect.*frame_end
    Pass length= (a number of frames) instead of frame_end=.
gpencil|'GPencil|"GPENCIL"
    Grease Pencil is now `grease_pencil` in names: bpy.ops.object.grease_pencil_add, the type 'GREASEPENCIL', and
    ordinary obj.modifiers. Strokes are made by frame.drawing.add_strokes([point counts]).
^NodesModifier .*(id propert|IDPropert)
    Set a node input as getattr(modifier.properties.inputs, socket.identifier).value.
^ShaderNodeBsdfPrincipled .*"(Specular|Emission|Clearcoat.*|Subsurface( Color)?|Transmission.*|Sheen)"
    Specular is now 'Specular IOR Level', Emission is 'Emission Color' (raise 'Emission Strength' from 0), Clearcoat
    is 'Coat Weight', 'Coat Roughness' and 'Coat Normal'. Use 'Subsurface Weight' (with 'Base Color'),
    'Transmission Weight' and 'Sheen Weight'.
ShaderNodeTexMusgrave
    Use ShaderNodeTexNoise, and choose the fractal with noise_type.
ShaderNodeBsdfVelvet
    Use ShaderNodeBsdfSheen.
CompositorNodeComposite
    End with a NodeGroupOutput, after
    tree.interface.new_socket('Image', in_out='OUTPUT', socket_type='NodeSocketColor').
'CompositorNodeOutputFile' .* '(base_path|file_slots|layer_slots)'
    Use node.directory, node.file_name and node.file_output_items.
"FAST" not found in \('FLOAT
    'FAST' is now called 'FLOAT'.
"NISHITA" not found
    Use 'MULTIPLE_SCATTERING'; dust_density is now aerosol_density.
"(FFMPEG|OPEN_EXR_MULTILAYER)" not found|not found in \('FFMPEG'\)
    First set image_settings.media_type: 'VIDEO' for FFMPEG, 'MULTI_LAYER_IMAGE' for layers, else 'IMAGE'.
1-2 args execution context
    Operators take no context dict: use `with bpy.context.temp_override(key=value):`.
keyword "apply_as"
    Drop apply_as. For a shape key, call bpy.ops.object.modifier_apply_as_shapekey.
keyword "view_align"
    Pass align='WORLD' or 'VIEW'.
ray_cast\(\).*depsgraph
    Pass bpy.context.evaluated_depsgraph_get() as the first argument.
No module named 'bgl'
    Draw with the gpu module.
wm\.collada_
    Collada was removed: use bpy.ops.export_scene.gltf or import_scene.gltf, or the FBX operators.
Object .* not in collection
    Unlink it from each of obj.users_collection.
StructRNA of type \w+ has been removed
    A reference is invalid once its data is removed: store the name beforehand, and use .get(name) later.
not in View Layer|ViewLayer .* does not contain
    Link it first with bpy.context.scene.collection.objects.link(obj), or include its excluded collection.
outdated internal index table
    Call ensure_lookup_table() on bm.verts, edges or faces, and again after adding or removing any.
NameError: name '[CD]' is
    C and D exist only in Blender's console: write bpy.context and bpy.data.
NameError: name '(pi|radians|degrees|sqrt|sin|cos|tan|atan2)'
    It is in `math`, which is already imported, as in math.radians(90).
NameError: name '(?!([CD]|pi|radians|degrees|sqrt|sin|cos|tan|atan2)')
    Functions, imports and plain values persist between successful calls, but references to Blender data do not:
    look them up again.
^\w+ EOFError
    A script cannot read input. Pass values in `args`.
^\w+ SystemExit
    The script called exit with a status other than 0, which counts as a failure.
"""

# How to initialize an attribute that is None, by attribute name.
INITIALIZATION_HINTS = {
    "animation_data": "Call animation_data_create() first.",
    "sequence_editor": "Call scene.sequence_editor_create() first.",
    "world": "Set scene.world = bpy.data.worlds.new(name).",
    "shape_keys": "Call obj.shape_key_add(name='Basis') first.",
    "rigid_body": "Call bpy.ops.rigidbody.object_add() with the object active.",
    "node_tree": "Set use_nodes = True first.",
    "active_object": "No object is active. bpy.data.objects.new() does not activate one: use its return value.",
}


class ErrorHint(NamedTuple):
    text: str
    is_exact: bool = False  # it locates what the script named, so it is shown even if a migration hint applies


def build_name_hints(label: str, names: Sequence[str], is_exact: bool = False) -> list[ErrorHint]:
    """Return one hint that lists `names` after `label`, or no hint if `names` is empty."""
    return [ErrorHint(f"{label} {', '.join(map(repr, names))}.", is_exact)] if names else []


def get_child_structs(owner: Rna) -> dict[str, Rna]:
    """Return the values of the pointer properties of `owner` that are set and not derived, by name."""
    names = [
        name
        for name, prop in get_rna_members(owner).items()
        if prop.type == "POINTER" and name not in DERIVED_PROPERTIES
    ]
    return {name: child for name in names if (child := getattr(owner, name, None)) is not None}


def get_moved_property_hints(owner: Rna, name: str) -> list[ErrorHint]:
    """Find the property `name` on a child of `owner`, or else on its datablock or a child of that datablock."""
    child_paths = [
        f".{child_name}.{name}"
        for child_name, child in get_child_structs(owner).items()
        if name in get_rna_members(child) or name in vars(type(child))
    ]
    datablock = getattr(owner, "id_data", None)
    if child_paths or datablock is None or datablock == owner:
        return build_name_hints("It is on a nested struct:", child_paths[:3], is_exact=True)
    root_name = type(datablock).__name__.lower()
    structs = {root_name: datablock}
    structs |= {f"{root_name}.{child_name}": child for child_name, child in get_child_structs(datablock).items()}
    paths = [f"{path}.{name}" for path, rna_struct in structs.items() if name in get_rna_members(rna_struct)]
    return build_name_hints("It has moved to", paths[:3], is_exact=True)


def get_attribute_hints(owner: Any, name: str) -> list[ErrorHint]:
    """Return hints for the attribute `name`, which `owner` lacks."""
    is_node = "bl_width_max" in get_rna_members(owner) and not isinstance(owner, type)
    input_sockets = list(owner.inputs) if is_node else []
    words = split_identifier(name)
    for node_socket in input_sockets:
        if split_identifier(node_socket.name) in (words, words[1:]):
            value = summarize_value(getattr(node_socket, "default_value", None))
            text = f"It is an input socket: inputs[{node_socket.name!r}].default_value, now {value!r}."
            return [ErrorHint(text, is_exact=True)]
    members = [member for member in list_public_names((*dir(owner), *get_rna_members(owner).keys())) if member != name]
    input_names = [node_socket.name for node_socket in input_sockets]
    return (
        get_moved_property_hints(owner, name)
        or build_name_hints("Nearest attributes:", find_close_matches(name, members, 4, 0.72))
        or build_name_hints("Many node options are now inputs. This node has", input_names)
    )


def get_key_hints(collection: Rna, key: object) -> list[ErrorHint]:
    """Return hints for a `key` or index that `collection` lacks."""
    if not is_rna_collection(collection):
        return []
    if not isinstance(key, str) or not len(collection):
        return [ErrorHint(f"The collection has {len(collection)} items.")]
    if isinstance(collection[0], bpy.types.Node):
        nodes = [f"{name}: {collection[name].type}" for name in find_close_matches(key, collection.keys(), 8)]
        return build_name_hints("Node names vary with language and edits, so find a node by .type. Nodes:", nodes)
    if isinstance(collection[0], bpy.types.NodeSocket):
        enabled_names = [node_socket.name for node_socket in collection if node_socket.enabled]
        return build_name_hints("With its current settings the node has", find_close_matches(key, enabled_names, 40))
    return build_name_hints("Nearest keys:", find_close_matches(key, collection.keys()))


def find_disabled_addon(operator_name: str) -> str:
    """Return the module name of a disabled add-on that appears to define `operator_name`, or "".

    Its source must contain the name, or a long word of the name that occurs in no registered operator.
    """
    function_name = operator_name.partition(".")[2]
    registered_words = {word for name in list_operator_names() for word in split_identifier(name)}
    rare_words = [word for word in split_identifier(function_name) if word not in registered_words and len(word) > 5]
    search_terms = [f'"{operator_name}"', f"'{operator_name}'", *(f"_{word}_" for word in rare_words)]
    untyped_addon_utils: Rna = addon_utils
    for module in untyped_addon_utils.modules():
        if module.__name__ in get_preferences().addons or not module.__file__.endswith("__init__.py"):
            continue
        for path in glob.glob(os.path.join(glob.escape(os.path.dirname(module.__file__)), "*.py")):
            with open(path, encoding="utf-8", errors="replace") as file:
                source = file.read()
            if any(term in source for term in search_terms):
                return str(module.__name__)
    return ""


def get_operator_hints(missing_name: str) -> list[ErrorHint]:
    """Return hints for an unregistered operator. Ranking by shared rare words finds one that has been renamed."""

    def get_word_stems(name: str) -> set[str]:
        return {word.removesuffix("s") for word in split_identifier(name)}

    if addon_name := find_disabled_addon(missing_name):
        text = f"It is in a disabled add-on: bpy.ops.preferences.addon_enable(module={addon_name!r})."
        return [ErrorHint(text, is_exact=True)]
    stems_by_name = {name: get_word_stems(name) for name in list_operator_names()}
    stem_counts = Counter(itertools.chain(*stems_by_name.values()))
    weights = {stem: math.log(len(stems_by_name) / (1 + stem_counts[stem])) for stem in get_word_stems(missing_name)}
    scores = {name: sum(weights.get(stem, -0.3) for stem in stems) for name, stems in stems_by_name.items()}
    min_score = 0.6 * sum(weights.values())
    word_matches = [name for name in heapq.nlargest(3, scores, key=scores.__getitem__) if scores[name] > min_score]
    matches = deduplicate(word_matches + find_close_matches(missing_name, stems_by_name, 3, 0.9))
    if not matches:
        return [ErrorHint("No operator has a similar name. It may need an add-on.")]
    return build_name_hints("Nearest operators:", [f"bpy.ops.{name}" for name in matches[:4]])


def get_node_type_hints(missing_type: str, tree_type: str) -> list[ErrorHint]:
    """Suggest node types that resemble `missing_type` and that a tree of `tree_type` accepts."""

    def normalize_type_name(type_name: str) -> str:
        """Return the words after the "...Node" prefix in sorted order, so that NoiseTexture matches TexNoise."""
        return "".join(sorted(split_identifier(re.sub(r"^\w*?Node", "", type_name).replace("Texture", "Tex"))))

    missing_type = re.sub(r"(Sep|Comb)(?:arate|ine)?(RGB|HSV)A?$", r"\1Color", missing_type)
    missing_type = missing_type.replace("SepColor", "SeparateColor").replace("CombColor", "CombineColor")
    # The initial distinguishes the shader, geometry and compositor nodes of the same name.
    node_types = {f"{normalize_type_name(name)} {name[0]}": name for name in dir(bpy.types) if "Node" in name}
    accepted_types = []
    for key in find_close_matches(normalize_type_name(missing_type), node_types, 12, 0.7):
        with create_temporary_node(node_types[key], tree_type) as node:
            if node:
                accepted_types.append(node_types[key])
    return build_name_hints("Nearest node types for this tree:", accepted_types[:4])


def get_context_hint(operator_module: str) -> str:
    """Describe the current context, and how to satisfy the poll of an operator in `operator_module`."""
    objects = get_view_layer().objects
    active_object = objects.active
    active_summary = (active_object.name, active_object.type) if active_object else None
    state = f"Mode: {bpy.context.mode}. Active: {active_summary}. Selected: {objects.selected.keys()[:5]}."
    required_mode = "EDIT" if operator_module in ("mesh", "uv", "curve", "armature") else operator_module.upper()
    if required_mode not in ("EDIT", "OBJECT", "POSE", "SCULPT"):
        return f"{state} An operator of another editor needs bpy.context.temp_override(area=, region=)."
    if not active_object:
        return f"{state} Set bpy.context.view_layer.objects.active = obj first."
    if required_mode == active_object.mode:
        return state
    return f"{state} With the target object active, call bpy.ops.object.mode_set(mode={required_mode!r})."


def get_operator_argument_hints(call: ast.Call, bpy_operator: Rna, message: str) -> list[ErrorHint]:
    """Suggest replacements for the unknown keywords of `call`, or else describe the arguments that `message` names."""
    parameters = describe_rna_properties(bpy_operator.get_rna_type())
    unknown_names = [keyword.arg for keyword in call.keywords if keyword.arg and keyword.arg not in parameters]
    if not unknown_names:
        rejected_names = re.findall(r"_OT_\w+\.(\w+)", message)
        return [ErrorHint(f"{name}: {parameters[name]}") for name in rejected_names if name in parameters]
    hints = []
    for name in unknown_names[:3]:
        hints += build_name_hints(f"Nearest to `{name}`:", find_close_matches(name, parameters, 3, 0.6))
    return hints + build_name_hints("Its arguments are", list(parameters)[:60])


def get_argument_hints(call: ast.Call, owner: Any, function: Any, message: str) -> list[ErrorHint]:
    """Return hints for a TypeError from `call`, whose `function` is an attribute of `owner`."""
    if hasattr(function, "get_rna_type"):
        return get_operator_argument_hints(call, function, message)
    if rna_function := get_rna_members(owner, "functions").get(getattr(call.func, "attr", "")):
        return [ErrorHint(f"Call it as {format_rna_signature(rna_function)}. Parameters with = are keyword-only.")]
    if type(function).__name__ == "BMeshOpFunc":
        return [ErrorHint(" ".join(function.__doc__.split())[:500])]
    return []


def find_failed_expression(tree: ast.AST, entry: types.TracebackType) -> ast.expr | None:
    """Return the innermost expression in `tree` that spans the failed instruction of `entry` and ends with it."""
    line, end_line, column, end_column = list(entry.tb_frame.f_code.co_positions())[entry.tb_lasti // 2]
    start = line or 0, column or 0
    candidates = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.expr)
        and (node.end_lineno, node.end_col_offset) == (end_line, end_column)
        and (node.lineno, node.col_offset) <= start
    ]
    return candidates[-1] if candidates else None


class ScriptErrorContext:
    """The expression of a script that raised `error`, and the variables of its frame."""

    def __init__(self, error: BaseException, source: str, entry: types.TracebackType) -> None:
        self.error = error
        self.tree = ast.parse(source)
        self.variables = {**entry.tb_frame.f_globals, **entry.tb_frame.f_locals}
        self.node = find_failed_expression(self.tree, entry)

    def resolve_value(self, node: ast.AST | None) -> Any:
        """Return the value of `node`, or None if it cannot be resolved."""
        try:
            return resolve_path_expression(node, self.variables) if node else None
        except LookupError:
            return None

    def get_migration_hints(self) -> list[ErrorHint]:
        owner = self.resolve_value(getattr(self.node, "value", None))
        if type(owner).__name__ == "bpy_prop_collection":
            owner = owner.data  # for a collection of sockets, the node
        subject = f"{type(owner).__name__} {type(self.error).__name__}: {self.error}"
        entries = re.findall(r"^(\S.*)((?:\n .*)+)", API_MIGRATION_HINTS, re.MULTILINE)
        return [ErrorHint(" ".join(text.split())) for pattern, text in entries if re.search(pattern, subject)]

    def find_assigned_expression(self, variable: ast.Name) -> ast.expr | None:
        """Return the right side of the last assignment to `variable` on or before its line."""
        values = [
            node.value
            for node in ast.walk(self.tree)
            if isinstance(node, ast.Assign)
            and node.lineno <= variable.lineno
            and variable.id in map(ast.unparse, node.targets)
        ]
        return max(values, key=lambda value: value.lineno, default=None)

    def get_none_hints(self, expression: ast.expr) -> list[ErrorHint]:
        """Trace an `expression` that is None back to the lookup that returned None."""
        text = f"`{ast.unparse(expression)}` is None"
        origin = expression
        if isinstance(expression, ast.Name) and (assigned_expression := self.find_assigned_expression(expression)):
            origin = assigned_expression
            text += f": it came from `{ast.unparse(origin)}` on line {origin.lineno}"
        hints = [ErrorHint(f"{text}.")]
        if isinstance(origin, ast.Call) and isinstance(origin.func, ast.Attribute):
            if origin.func.attr == "get" and origin.args:
                hints += get_key_hints(self.resolve_value(origin.func.value), self.resolve_value(origin.args[0]))
        attribute = getattr(origin, "attr", "")
        names = attribute, f"active_{attribute}"
        return hints + [ErrorHint(INITIALIZATION_HINTS[name]) for name in names if name in INITIALIZATION_HINTS]

    def get_runtime_hints(self) -> list[ErrorHint]:
        """Return hints derived from the frame's values. Blender identifies most errors only by their message."""
        error = self.error
        node = self.node
        message = str(error)
        accessor = getattr(node, "func", node)
        owner = self.resolve_value(getattr(accessor, "value", None))
        if match := re.search(r'operator "bpy\.ops\.(.*?)" error, could not be found', message):
            return get_operator_hints(match[1])
        if match := re.search(r"bpy\.ops\.(\w+)\.\w+\.poll\(\)", message):
            return [ErrorHint(get_context_hint(match[1]))]
        if match := re.search(r"""["']([^"']*)["'] not found in (\(.*\))""", message):
            valid_values = re.findall("'(.*?)'", match[2])
            return build_name_hints("Nearest values:", find_close_matches(match[1], valid_values, 2, 0.7))
        if match := re.search(r"(?:Node type|node of type) (\w+)", message):
            return get_node_type_hints(match[1], owner.id_data.bl_idname if owner is not None else "")
        if match := re.search(r'keyframe_insert\(\) property "(\w+)" not found', message):
            return get_attribute_hints(owner, match[1])
        if "'NoneType' object" in message and isinstance(node, (ast.Attribute, ast.Subscript)):
            return self.get_none_hints(node.value)
        if isinstance(node, ast.Attribute):
            if prop := get_rna_members(owner).get(node.attr):
                text = f"{node.attr} is {format_property(prop, owner)}."
                if prop.subtype.startswith("COLOR"):
                    text += f" It takes {'RGBA'[: prop.array_length]}."
                return [ErrorHint(text)]
            if isinstance(error, AttributeError):
                # An owner that a call returned cannot be resolved, but the error references it or names its type.
                match = re.match(r"'(\w+)' object", message)
                owner_type = getattr(bpy.types, match[1], None) if match else None
                candidates = [candidate for candidate in (owner, error.obj, owner_type) if candidate is not None]
                return get_attribute_hints(candidates[0], node.attr) if candidates else []
        if isinstance(error, LookupError) and isinstance(node, ast.Subscript):
            return get_key_hints(owner, self.resolve_value(node.slice))
        if isinstance(error, TypeError) and isinstance(node, ast.Call):
            return get_argument_hints(node, owner, self.resolve_value(accessor), message)
        return []


def get_error_hints(error: BaseException, sources: Mapping[str, str]) -> list[str]:
    """Return hints for the innermost frame of `error` that is in `sources`, the client's code by file name."""
    script_entry = None
    entry = error.__traceback__
    while entry:
        if entry.tb_frame.f_code.co_filename in sources:
            script_entry = entry
        entry = entry.tb_next
    if not script_entry:
        return []
    migration_hints: list[ErrorHint] = []
    runtime_hints: list[ErrorHint] = []
    with contextlib.suppress(Exception):  # a failure to compute a hint must not hide the script's error
        context = ScriptErrorContext(error, sources[script_entry.tb_frame.f_code.co_filename], script_entry)
        migration_hints = context.get_migration_hints()
        runtime_hints = context.get_runtime_hints()
    if migration_hints:
        runtime_hints = [hint for hint in runtime_hints if hint.is_exact]
    return [hint.text for hint in runtime_hints + migration_hints]


# ======================================== Script analysis ========================================
# Compiles a script, and determines from its syntax tree whether it is read-only, which names it references, and where
# its last write is. Nothing here runs or rewrites the script.

# ---------------------------------------- Effect analysis ----------------------------------------
# The tables are allowlists. Anything that is missing from them counts as a write, which costs an undo step and never
# loses work.


class Effect(enum.IntEnum):
    """What a script, or one node of it, can do to the open file."""

    NONE = 0  # it needs no restore point
    DETECTABLE = 1  # a snapshot covers all of its writes, so it is a change only if the snapshots differ
    UNKNOWN = 2  # it always counts as a change


def compile_name_pattern(alternatives: str) -> re.Pattern[str]:
    """Return a pattern for `fullmatch` from the whitespace-separated `alternatives`, in which * is a wildcard."""
    return re.compile("|".join(item.replace(".", r"\.").replace("*", ".*") for item in alternatives.split()))


# Functions, by qualified name, whose result holds no reference to Blender's data at any depth.
VALUE_FUNCTIONS = compile_name_pattern(
    """builtins.(abs|all|any|ascii|bin|bool|bytearray|bytes|callable|chr|complex|dir|divmod|float|format|hasattr|hash)
    builtins.(help|hex|id|int|isinstance|issubclass|len|oct|open|ord|pow|print|range|repr|round|slice|str)
    builtins.(*Error|Exception|SystemExit|str.*) bmesh.(new|geometry.*) bpy.path.*
    bpy.utils.(*_path|blend_paths|units.*) bpy.app.(timers.is_registered|is_job_running)
    bpy_extras.(view3d_utils.*|object_utils.world_to_camera_view) addon_utils.check sys.(exit|getsizeof|std*.write)
    (base64|cmath|colorsys|csv|datetime|fnmatch|fractions|glob|hashlib|io|json|math|mathutils|os|pathlib|platform).*
    (pprint|re|statistics|string|struct|tempfile|textwrap|time|traceback).* numpy.(?!asarray|frombuffer|random)*"""
)
# Functions that return a new container, which may contain the items of their arguments.
CONTAINER_FUNCTIONS = compile_name_pattern(
    """builtins.(dict|dict.fromkeys|enumerate|filter|frozenset|iter|list|reversed|set|sorted|sum|tuple|zip)
    collections.* itertools.(?!starmap|accumulate)* heapq.n(largest|smallest)"""
)
# Other functions that change nothing in Blender, given that `bmesh.from_edit_mesh` is checked where it is called.
READ_ONLY_FUNCTIONS = compile_name_pattern(
    """builtins.(getattr|map|max|min|next|type|super|property|staticmethod|classmethod|object) itertools.*
    bmesh.(from_edit_mesh|ops.*|utils.*)
    bpy_extras.(anim_utils.*_get_*|mesh_utils.*) addon_utils.module* inspect.(get*|is*|signature)
    operator.(attrgetter|itemgetter) functools.(cache|lru_cache|wraps) contextlib.(suppress|redirect_std*)
    bisect.* dataclasses.* enum.* heapq.* numpy.* random.* typing.*"""
)
# Packages whose import changes nothing in Blender, in addition to the standard library.
SIDE_EFFECT_FREE_MODULES = ("bpy", "bpy_extras", "bmesh", "mathutils", "numpy", "addon_utils")
# Methods that change nothing, whatever their receiver. Those of the second pattern return a new value.
READ_ONLY_METHODS = compile_name_pattern(
    """get keys values items find index count most_common *_get get_* evaluated_geometry instance_references
    instances_pointcloud id_properties_ui path_resolve path_from_id user_map user_of_id file_path_map find_armature
    rna_ancestors type_recast bl_rna_get_subclass* channelbag other_vert temp_override poll idname idname_py
    ensure_lookup_table index_update to_(mesh|curve)* ray_cast difference intersection union"""
)
VALUE_METHODS = compile_name_pattern(
    """to_(?!mesh|curve)* calc_* is_* as_(dict|pointer|string) evaluate closest_point_on_mesh convert_space range weight
    camera_fit_coords view_frame frame_path filepath_from_user statistics domain_size
    *(ted|sed|zed) angle angle_signed cross decompose determinant dot lerp orthogonal project reflect slerp
    rotation_difference overlap find_(nearest*|n|range)
    all any argmax argmin argsort astype max mean min ravel reshape round std sum
    tolist capitalize center decode encode *swith format is(alpha|digit|lower|upper) *just *lower *partition *strip
    replace rsplit splitlines title upper zfill group groups issubset"""
)
MATH_PROPERTIES = compile_name_pattern(
    "co normal center location scale dimensions translation head* tail* matrix* rotation_*"
)
# OperatorGuard handles the save and open operators, and exporters written in C evaluate a copy of the scene.
READ_ONLY_OPERATORS = compile_name_pattern("wm.(alembic|obj|ply|stl|usd)_export wm.(save|save_as|open|revert)_mainfile")
DETECTABLE_OPERATORS = compile_name_pattern("export_scene.(gltf|fbx) export_anim.bvh object.select_all")
DETECTABLE_METHODS = ("copy", "frame_set", "select_set")
HIGHER_ORDER_FUNCTIONS = compile_name_pattern(
    "builtins.(map|filter|iter) itertools.(starmap|*while|filterfalse) *.defaultdict"
)
DYNAMIC_NAMES = {"getattr", "setattr", "attrgetter", "eval", "exec", "globals", "locals", "vars", "dir", "__import__"}
# Methods that insert into a container: 1 if the argument becomes an item, 0 if its items do.
INSERTING_METHODS = {"append": 1, "appendleft": 1, "add": 1, "insert": 1, "setdefault": 1, "extend": 0, "update": 0}
SCALAR_ATTRIBUTES = ("name", "type", "x", "y", "z", "length")
MAX_KEY_PATH_LENGTH = 6  # levels of nested containers that are followed

KeyPath = tuple[object, ...]  # keys and attribute names into a nested value. None matches any key
ITERATION_KEY = object()  # as a key: what iterating yields, which for a dict is its keys


class Binding(NamedTuple):
    """One assignment to a variable: `variable[target_path] = value[value_path]`. A `value` of None is unknown."""

    value: ast.AST | None
    value_path: KeyPath = ()
    target_path: KeyPath = ()


def get_path_key(node: ast.Attribute | ast.Subscript) -> object:
    """Return the attribute name or the constant string key of `node`, or None for any other subscript."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.slice.value if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str) else None


def do_keys_match(stored: object, queried: object) -> bool:
    """Return whether a value stored under the key `stored` can be read under the key `queried`."""
    if stored is ITERATION_KEY:
        return queried is ITERATION_KEY
    return stored is None or queried is None or queried is ITERATION_KEY or stored == queried


def is_math_property(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and bool(MATH_PROPERTIES.fullmatch(node.attr))


def is_counter_update(node: ast.AugAssign) -> bool:
    """Return True if `node` adds or subtracts a constant, which no vector or matrix accepts."""
    return isinstance(node.op, (ast.Add, ast.Sub)) and isinstance(node.value, ast.Constant)


def is_side_effect_free_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package in SIDE_EFFECT_FREE_MODULES or package in sys.stdlib_module_names


class EffectAnalyzer:
    """Finds the effect of each node of a script.

    It ignores control flow and scopes: a variable has all the values that any statement assigns to its name. A store
    or a method call is read-only if its target is detached: created by the script, and not a view of Blender's data.
    """

    def __init__(self, nodes: Sequence[ast.AST], inherited: Json) -> None:
        """`inherited` holds the variables from earlier scripts whose definitions are not among `nodes`."""
        self.inherited = inherited
        self.bindings: dict[str, list[Binding]] = defaultdict(list)
        self.imports: dict[str, str] = {}  # qualified names, by variable
        self.star_imports: list[str] = []
        self.functions: dict[str, list[ast.FunctionDef]] = defaultdict(list)
        self.calls: dict[str, list[ast.Call]] = defaultdict(list)  # by the variable that is called
        self.stored_attributes: set[str] = set()
        self.detached_cache: dict[tuple[str, KeyPath], bool] = {}
        self.uses_edit_mesh = False
        for node in nodes:
            if type(node) not in (ast.Name, ast.Attribute, ast.Tuple, ast.BinOp):  # most nodes, none of which binds
                self.collect_bindings(node)
        for name, functions in self.functions.items():
            for function in functions:
                self.bind_parameters(function, self.calls[name])

    def collect_bindings(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self.bind_target(target, node.value)
        elif isinstance(node, (ast.AnnAssign, ast.NamedExpr, ast.AugAssign)):
            self.bind_target(node.target, node.value, is_update=isinstance(node, ast.AugAssign))
        elif isinstance(node, (ast.For, ast.comprehension)):
            self.bind_target(node.target, node.iter, (ITERATION_KEY,))
        elif isinstance(node, ast.withitem) and node.optional_vars:
            self.bind_target(node.optional_vars, node.context_expr)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            self.bindings[node.name].append(Binding(node))
            if isinstance(node, ast.FunctionDef):
                self.functions[node.name].append(node)
        elif isinstance(node, ast.Lambda):
            self.bind_parameters(node, [])
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            self.collect_imports(node)
        elif isinstance(node, ast.Call):
            self.collect_call(node)
        elif isinstance(node, (ast.MatchAs, ast.MatchStar)) and node.name:
            self.bindings[node.name].append(Binding(None))

    def collect_imports(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if alias.name == "*" and isinstance(node, ast.ImportFrom):
                self.star_imports.append(node.module or "")
            elif isinstance(node, ast.ImportFrom):
                self.imports[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            elif alias.asname:
                self.imports[alias.asname] = alias.name
            else:
                package = alias.name.partition(".")[0]
                self.imports[package] = package
            self.uses_edit_mesh |= alias.name == "from_edit_mesh"

    def collect_call(self, call: ast.Call) -> None:
        if isinstance(call.func, ast.Name):
            self.calls[call.func.id].append(call)
        elif isinstance(call.func, ast.Attribute):
            self.uses_edit_mesh |= call.func.attr == "from_edit_mesh"
            depth = INSERTING_METHODS.get(call.func.attr)
            if depth is not None:
                for value in call.args[-1:]:
                    self.bind_target(call.func.value, value, target_path=(None,) * depth, is_update=True)
                for key in call.args[:-1]:
                    self.bind_target(call.func.value, key, target_path=(ITERATION_KEY,))
                for keyword in call.keywords:
                    self.bind_target(call.func.value, keyword.value, target_path=(keyword.arg,))

    def bind_target(
        self,
        target: ast.expr,
        value: ast.AST | None,
        value_path: KeyPath = (),
        target_path: KeyPath = (),
        is_update: bool = False,
    ) -> None:
        """Record `target[target_path] = value[value_path]`. An update, such as +=, only adds the items of `value`."""
        if is_update and not target_path:
            self.bind_target(target, value, (ITERATION_KEY,), (None,))
        elif isinstance(target, ast.Name):
            self.bindings[target.id].append(Binding(value, value_path, target_path))
        elif isinstance(target, (ast.Attribute, ast.Subscript)):
            if isinstance(target, ast.Attribute) and not target_path:
                self.stored_attributes.add(target.attr)
            elif isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Slice) and not target_path:
                self.bind_target(target.value, target.slice, target_path=(ITERATION_KEY,))
            self.bind_target(target.value, value, value_path, (get_path_key(target), *target_path))
        elif isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute):  # as in d.setdefault(k, [])
            self.bind_target(target.func.value, value, value_path, (None, *target_path))
        elif isinstance(target, (ast.Tuple, ast.List)):
            is_parallel = isinstance(value, ast.Tuple) and not value_path and len(value.elts) == len(target.elts)
            for index, item in enumerate(target.elts):
                if is_parallel and isinstance(value, ast.Tuple):
                    self.bind_target(item, value.elts[index])
                else:
                    self.bind_target(item, value, (*value_path, ITERATION_KEY))
        elif isinstance(target, ast.Starred):
            self.bind_target(target.value, None)

    def bind_parameters(self, function: ast.FunctionDef | ast.Lambda, calls: Sequence[ast.Call]) -> None:
        """Bind each parameter to its default and to its arguments in `calls`. With no calls, its value is unknown."""
        signature = function.args
        positional = [*signature.posonlyargs, *signature.args]
        defaults = dict(zip(reversed(positional), reversed(signature.defaults)))
        for index, parameter in enumerate([*positional, *signature.kwonlyargs, signature.vararg, signature.kwarg]):
            if parameter is None:
                continue
            values: list[ast.AST | None] = [defaults[parameter]] if parameter in defaults else []
            for call in calls:
                values += call.args[index : index + 1]
                values += [keyword.value for keyword in call.keywords if keyword.arg in (parameter.arg, None)]
                values += [argument for argument in call.args if isinstance(argument, ast.Starred)]
            if parameter.arg == "self" and index == 0:
                values = [parameter]  # an instance of the script's class. Blender calls only registered ones
            elif not calls or parameter not in positional:
                values.append(None)
            self.bindings[parameter.arg] += map(Binding, values)

    def resolve_name(self, node: ast.AST | None) -> str:
        """Return the qualified name of a module's member, such as "math.sin", or "" for any other expression."""
        if isinstance(node, ast.Attribute):
            owner = self.resolve_name(node.value)
            return f"{owner}.{node.attr}" if owner else ""
        if not isinstance(node, ast.Name):
            return ""
        if any(not binding.target_path for binding in self.bindings.get(node.id, ())):
            return ""
        if node.id in self.imports:
            return self.imports[node.id]
        if node.id in self.inherited:
            return self.resolve_inherited_name(node.id)
        modules = [name for name in self.star_imports if hasattr(sys.modules.get(name), node.id)]
        return f"{modules[-1] if modules else 'builtins'}.{node.id}"

    def resolve_inherited_name(self, name: str) -> str:
        """Return the qualified name of the value of the inherited variable `name`, or "" if it has none."""
        value = self.inherited[name]
        if type(value) is types.ModuleType:
            return value.__name__
        if value is bpy.data or value is bpy.context:
            return "bpy.data" if value is bpy.data else "bpy.context"
        if type(value) in (type, types.BuiltinFunctionType, types.FunctionType):
            return f"{'mathutils' if value in get_math_types() else value.__module__}.{value.__name__}"
        return ""

    def is_detached(self, node: ast.AST | None, path: KeyPath = ()) -> bool:
        """Return True if the value of `node[path]` is certain not to be Blender's data, nor a view of it."""
        if node is None or len(path) > MAX_KEY_PATH_LENGTH:
            return False
        if isinstance(node, (ast.Constant, ast.JoinedStr, ast.Compare, ast.UnaryOp, ast.Lambda, ast.FunctionDef)):
            return True
        if isinstance(node, ast.arg):  # `self`, whose other attributes may come from anywhere, as in a dataclass
            return not path or path[0] in self.stored_attributes
        if isinstance(node, ast.Name):
            return self.is_variable_detached(node.id, path)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
            return self.is_detached(node.value, path)
        if isinstance(node, ast.Attribute) and node.attr in SCALAR_ATTRIBUTES:
            return True
        if isinstance(node, (ast.Attribute, ast.Subscript)):
            return self.is_detached(node.value, (get_path_key(node), *path))
        if isinstance(node, ast.Call):
            return self.is_result_detached(node, path)
        if isinstance(node, (ast.IfExp, ast.BoolOp)):
            values = node.values if isinstance(node, ast.BoolOp) else [node.body, node.orelse]
            return all(self.is_detached(value, path) for value in values)
        if isinstance(node, ast.BinOp):
            may_join_containers = path and not isinstance(node.op, (ast.MatMult, ast.Div))
            return not may_join_containers or (self.is_detached(node.left, path) and self.is_detached(node.right, path))
        return self.are_items_detached(node, path)

    def are_items_detached(self, node: ast.AST, path: KeyPath) -> bool:
        """Implement `is_detached` for a container display or a comprehension."""
        items: Sequence[ast.AST | None]
        if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
            items = node.elts
        elif isinstance(node, (ast.ListComp, ast.SetComp, ast.GeneratorExp)):
            items = [node.elt]
        elif isinstance(node, ast.DictComp):
            items = [node.value, node.key] if path[:1] == (ITERATION_KEY,) else [node.value]
        elif isinstance(node, ast.Dict):
            items = [*node.keys] if path[:1] == (ITERATION_KEY,) else []
            for key, value in zip(node.keys, node.values):
                if path and do_keys_match(key.value if isinstance(key, ast.Constant) else None, path[0]):
                    items = [*items, value if key else None]  # a key of None means **value
        else:
            return False
        return not path or all(self.is_detached(item, path[1:]) for item in items)

    def is_variable_detached(self, name: str, path: KeyPath) -> bool:
        if (name, path) in self.detached_cache:
            return self.detached_cache[name, path]
        bindings = self.bindings.get(name, [])
        if name in self.inherited:
            is_detached = is_plain_data(self.inherited[name])
        else:
            is_detached = name not in self.imports and any(not binding.target_path for binding in bindings)
        previous_cache = dict(self.detached_cache)
        self.detached_cache[name, path] = True  # assumed while a recursive definition is followed
        for value, value_path, target_path in bindings:
            if is_detached and len(target_path) <= len(path) and all(map(do_keys_match, target_path, path)):
                is_detached = self.is_detached(value, value_path + path[len(target_path) :])
        if not is_detached:
            self.detached_cache = previous_cache | {(name, path): False}  # discards what followed from the assumption
        return is_detached

    def is_result_detached(self, call: ast.Call, path: KeyPath) -> bool:
        name = self.resolve_name(call.func)
        if VALUE_FUNCTIONS.fullmatch(name):
            return True
        if name == "collections.defaultdict" and path and len(call.args) == 1:
            factory = call.args[0]
            if isinstance(factory, ast.Lambda):
                return self.is_detached(factory.body, path[1:])
            return self.is_result_detached(ast.Call(factory, [], []), path[1:])
        if CONTAINER_FUNCTIONS.fullmatch(name):
            paths = [(ITERATION_KEY, *path[1:]), (ITERATION_KEY, ITERATION_KEY, *path[1:])]  # it may flatten one level
            arguments = [self.is_detached(argument, item_path) for argument in call.args for item_path in paths]
            keywords = [self.is_detached(keyword.value, path[1:]) for keyword in call.keywords]
            return not path or all(arguments + keywords)
        if name in ("builtins.min", "builtins.max") and len(call.args) > 1:
            return all(self.is_detached(argument, path) for argument in call.args)
        if isinstance(call.func, ast.Name):
            definitions = [binding.value for binding in self.bindings.get(call.func.id, ())]
            return bool(definitions) and all(self.is_return_value_detached(item, path) for item in definitions)
        if not isinstance(call.func, ast.Attribute):
            return False
        receiver, method = call.func.value, call.func.attr
        if method in ("get", "setdefault", "pop"):
            defaults = call.args[1:]
            return self.is_detached(receiver, (None, *path)) and all(self.is_detached(item, path) for item in defaults)
        if method == "items" and len(path) > 1:
            return self.is_detached(receiver, (ITERATION_KEY, *path[2:]))
        if method == "copy" and is_math_property(receiver):
            return True
        if method in ("copy", "values"):
            return not path or self.is_detached(receiver, path)
        return bool(VALUE_METHODS.fullmatch(method)) or (method == "to_mesh" and not path)

    def is_return_value_detached(self, definition: ast.AST | None, path: KeyPath) -> bool:
        if isinstance(definition, ast.ClassDef):
            return not path
        if not isinstance(definition, ast.FunctionDef):
            return False
        key = f"{definition.name}() at {definition.lineno}"  # a pseudo-variable, so that recursion terminates
        if key not in self.bindings:
            results = [
                node for node in ast.walk(definition) if isinstance(node, (ast.Return, ast.Yield, ast.YieldFrom))
            ]
            self.bindings[key] = [Binding(node.value if isinstance(node, ast.Return) else None) for node in results]
        return self.is_variable_detached(key, path)

    def get_effect(self, node: ast.AST) -> Effect:
        """Return the effect of `node` itself, without that of its children."""
        if isinstance(node, ast.Call):
            return self.get_call_effect(node)
        is_read_only = True
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            if isinstance(node, ast.Attribute) and node.attr == "frame_current":
                return Effect.DETECTABLE
            is_read_only = self.is_detached(node.value)
        elif isinstance(node, ast.AugAssign):  # `position += offset` changes a vector in place
            is_read_only = self.is_detached(node.target) or is_counter_update(node)
        elif isinstance(node, ast.Import):
            is_read_only = all(is_side_effect_free_module(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            is_read_only = is_side_effect_free_module(node.module or "")
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            functions = [item.func if isinstance(item, ast.Call) else item for item in node.decorator_list]
            return max((self.get_callee_effect(function) for function in functions), default=Effect.NONE)
        return Effect.NONE if is_read_only else Effect.UNKNOWN

    def get_call_effect(self, call: ast.Call) -> Effect:
        callbacks = [keyword.value for keyword in call.keywords if keyword.arg in ("key", "default_factory")]
        name = self.resolve_name(call.func)
        if HIGHER_ORDER_FUNCTIONS.fullmatch(name):
            callbacks += call.args[:1] if name != "builtins.iter" else call.args[:-1]
        streams = [keyword.value for keyword in call.keywords if keyword.arg in ("file", "out")]
        if not all(self.resolve_name(stream).startswith("sys.std") or self.is_detached(stream) for stream in streams):
            return Effect.UNKNOWN
        return max([self.get_callee_effect(call.func, call), *map(self.get_callee_effect, callbacks)])

    def get_callee_effect(self, function: ast.AST | None, call: ast.Call | None = None) -> Effect:
        """Return the effect of calling `function`. The body of a script's function is analyzed at its definition."""
        if isinstance(function, (ast.Lambda, ast.FunctionDef, ast.ClassDef, ast.Constant)):
            return Effect.NONE
        name = self.resolve_name(function)
        if name.startswith("bpy.ops.") and name.count(".") == 3:
            operator_name = name.removeprefix("bpy.ops.")
            if READ_ONLY_OPERATORS.fullmatch(operator_name):
                return Effect.NONE
            return Effect.DETECTABLE if DETECTABLE_OPERATORS.fullmatch(operator_name) else Effect.UNKNOWN
        if name.startswith(("bmesh.ops.", "bmesh.utils.")):
            converts_mesh = "bmesh" in name.removeprefix("bmesh.")  # such as bmesh.ops.bmesh_to_mesh
            if self.uses_edit_mesh or converts_mesh:
                return Effect.UNKNOWN
        if any(pattern.fullmatch(name) for pattern in (VALUE_FUNCTIONS, CONTAINER_FUNCTIONS, READ_ONLY_FUNCTIONS)):
            return Effect.NONE
        if re.fullmatch(r"bpy\.data\.meshes\.(new_from_object|remove)", name):
            return Effect.DETECTABLE
        if isinstance(function, ast.Attribute):
            is_module_function = name and not name.startswith(("bpy.context.", "bpy.data.", "bpy.types.", "bpy.ops."))
            return self.get_method_effect(function, call, is_module_function=bool(is_module_function))
        if isinstance(function, ast.Name) and function.id not in {*self.inherited, *self.imports}:
            values = [binding.value for binding in self.bindings.get(function.id, ())]
            if values and all(isinstance(value, (ast.Lambda, ast.FunctionDef, ast.ClassDef)) for value in values):
                return Effect.NONE
        if isinstance(function, ast.Call) and self.resolve_name(function.func).startswith("operator."):
            return self.get_callee_effect(function.func)
        return Effect.UNKNOWN

    def get_method_effect(self, function: ast.Attribute, call: ast.Call | None, is_module_function: bool) -> Effect:
        """Return the effect of calling the attribute `function`. `call` is None if it is a callback or a decorator."""
        receiver, method = function.value, function.attr
        has_arguments = call is None or bool(call.args or call.keywords)
        if is_module_function:
            return Effect.NONE if method in ("get", "keys", "values", "items", "split") else Effect.UNKNOWN
        if method == "to_mesh" and (call is None or call.args):  # BMesh.to_mesh(mesh), not Object.to_mesh()
            return Effect.UNKNOWN
        if READ_ONLY_METHODS.fullmatch(method) or VALUE_METHODS.fullmatch(method):
            return Effect.NONE
        if self.is_detached(receiver) and method not in self.stored_attributes:
            return Effect.NONE
        if method == "copy" and is_math_property(receiver):
            return Effect.NONE
        if method == "split" and call and (not call.args or isinstance(getattr(call.args[0], "value", 0), str)):
            return Effect.NONE  # str.split, not Strip.split
        if method == "update" and not has_arguments and self.is_depsgraph_or_view_layer(receiver):
            return Effect.NONE
        if method == "select_set" and self.uses_edit_mesh:
            return Effect.UNKNOWN
        if call and any(keyword.arg == "view_layer" for keyword in call.keywords):
            return Effect.UNKNOWN
        return Effect.DETECTABLE if method in DETECTABLE_METHODS else Effect.UNKNOWN

    def is_depsgraph_or_view_layer(self, node: ast.AST | None) -> bool:
        values = [item.value for item in self.bindings.get(node.id, ())] if isinstance(node, ast.Name) else [node]
        names = {getattr(value.func if isinstance(value, ast.Call) else value, "attr", "") for value in values}
        return bool(names) and names <= {"view_layer", "depsgraph", "evaluated_depsgraph_get"}


@functools.cache
def get_math_types() -> tuple[Any, ...]:
    return tuple(getattr(mathutils, name) for name in FLOAT32_TYPE_NAMES[:5])


def is_plain_data(value: object) -> bool:
    """Return True for a literal's type or a mathutils type. Variables with Blender's data were removed earlier."""
    return type(value) in (int, float, bool, str, bytes, type(None), tuple, list, dict, set, *get_math_types())


# ---------------------------------------- Compiled scripts ----------------------------------------


def iterate_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code`, and the code of all functions and classes within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iterate_code_objects(constant)


def collect_code_symbols(codes: Iterable[types.CodeType]) -> set[str]:
    """Return the global variables, attribute names and string constants of `codes`."""
    symbols: set[str] = set()
    for code in codes:
        symbols.update(code.co_names)
        symbols.update(constant for constant in code.co_consts if isinstance(constant, str))
    return symbols


def list_ast_nodes(root: ast.AST) -> list[ast.AST]:
    """Return the nodes of `ast.walk(root)`, except constants and Load and Store contexts. It is three times as fast."""
    nodes = [root]
    skipped_types = {ast.Constant, ast.Load, ast.Store, int, bool, str, type(None)}
    for node in nodes:
        for child in vars(node).values():
            if type(child) is list:
                nodes += [item for item in child if type(item) not in skipped_types]
            elif type(child) not in skipped_types:
                nodes.append(child)
    return nodes


SourcePosition = tuple[int, int]  # line and column
END_OF_SOURCE = (sys.maxsize, 0)


def get_end_position(node: Any) -> SourcePosition:
    return node.end_lineno, node.end_col_offset


class Loop(NamedTuple):
    """A `for` statement or a comprehension."""

    node: Any
    lines: range
    target_names: list[str]

    @staticmethod
    def from_node(node: Any) -> Loop:
        clauses = [node] if isinstance(node, ast.For) else node.generators
        names = [item.id for clause in clauses for item in ast.walk(clause.target) if isinstance(item, ast.Name)]
        return Loop(node, range(node.lineno, node.end_lineno + 1), names)


class Script:
    """A script, compiled as written. Its last expression is compiled separately, to give the result."""

    def __init__(self, source: str, filename: str) -> None:
        self.source = source
        self.filename = filename
        try:
            self.tree = ast.parse(source, filename)
            statements = list(self.tree.body)
            self.last_expression = None
            if statements and isinstance(last := statements[-1], ast.Expr):
                statements.pop()
                self.last_expression = compile(ast.Expression(last.value), filename, "eval", dont_inherit=True)
            self.body = compile(ast.Module(statements, []), filename, "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            cause = truncate_middle("".join(traceback.format_exception_only(error)), 2000)
            raise ToolError(f"{cause}Nothing ran. Fix the script and send it again.") from None
        top_level = filter(None, (self.body, self.last_expression))
        self.code_objects = [code for root in top_level for code in iterate_code_objects(root)]
        self.function_code_objects = [code for code in self.code_objects if code.co_name != "<module>"]
        self.symbols = collect_code_symbols(self.code_objects)
        # Global variables, attribute names and string constants: every name that the script could look up.
        self.is_dynamic = bool(self.symbols & (DYNAMIC_NAMES - {"getattr", "setattr"}))  # it can access any variable

    @property
    def label(self) -> str:
        return self.source.lstrip().partition("\n")[0].strip("# \t\r")

    def contains_code(self, code: types.CodeType) -> bool:
        """Compare by identity, because an earlier script can have an equal code object."""
        return any(code is candidate for candidate in self.code_objects)

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        return list_ast_nodes(self.tree)

    @functools.cached_property
    def variable_names(self) -> set[str]:
        """The local and global variables. Unlike `symbols`, it has no attribute that is named like a variable."""
        return {node.id for node in self.nodes if type(node) is ast.Name}

    @functools.cached_property
    def overwritten_variables(self) -> set[str]:
        """The variables that a top-level statement assigns before any statement reads them."""
        first_reads: dict[str, SourcePosition] = {}
        for node in self.nodes:
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
                position = node.lineno, node.col_offset
                first_reads[node.id] = min(position, first_reads.get(node.id, position))
        overwritten = set()
        for statement in self.tree.body:
            if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
                overwritten.add(statement.name)
            elif isinstance(statement, ast.Assign):
                names = [target.id for target in statement.targets if isinstance(target, ast.Name)]
                end = get_end_position(statement)
                overwritten.update(name for name in names if first_reads.get(name, END_OF_SOURCE) > end)
        return overwritten

    @functools.cached_property
    def last_frame_assignment(self) -> SourcePosition:
        """The end of the last assignment to `frame_current`."""
        stores = [node for node in self.nodes if type(node) is ast.Attribute and type(node.ctx) is ast.Store]
        return max((get_end_position(node) for node in stores if node.attr == "frame_current"), default=(0, 0))

    @functools.cached_property
    def loops(self) -> list[Loop]:
        """The `for` statements and comprehensions."""
        loop_types = (ast.For, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
        return [Loop.from_node(node) for node in self.nodes if isinstance(node, loop_types)]

    @functools.cached_property
    def loop_local_variables(self) -> dict[str, list[range]]:
        """The variables that are used only within `for` statements that assign them, with the lines of those loops."""
        line_ranges = defaultdict(list)
        comprehension_locals: set[ast.AST] = set()
        for loop in self.loops:
            name_nodes = [node for node in ast.walk(loop.node) if isinstance(node, ast.Name)]
            if isinstance(loop.node, ast.For):
                for name in {node.id for node in name_nodes if isinstance(node.ctx, ast.Store)}:
                    line_ranges[name].append(loop.lines)
            else:
                targets = {getattr(generator.target, "id", "") for generator in loop.node.generators}
                comprehension_locals.update(node for node in name_nodes if node.id in targets)
        for node in self.nodes:
            if isinstance(node, ast.Name) and node not in comprehension_locals and node.id in line_ranges:
                if not any(node.lineno in lines for lines in line_ranges[node.id]):
                    del line_ranges[node.id]
        return line_ranges


class ScriptAnalysis:
    """What is known about a script before it runs, including the functions that it inherits from earlier scripts."""

    def __init__(self, script: Script, definitions: Sequence[ast.AST], inherited: Json, symbols: set[str]) -> None:
        self.script = script
        self.symbols = symbols
        self.nodes = [*script.nodes, *(node for definition in definitions for node in list_ast_nodes(definition))]
        self.analyzer = EffectAnalyzer(self.nodes, inherited)
        self.effect = Effect.NONE
        for node in self.nodes:
            self.effect = max(self.effect, self.get_effect(node))
            if self.effect is Effect.UNKNOWN:
                break
        names = [name for name, value in inherited.items() if not is_plain_data(value)]
        modules = [self.analyzer.resolve_inherited_name(name) for name in names]
        if not all(modules):  # an instance or a closure, whose code is unknown
            self.effect = Effect.UNKNOWN
        modules += [*self.analyzer.imports.values(), *self.analyzer.star_imports]
        # Whether it can run code, or access an attribute, that is not in `symbols`.
        self.is_opaque = bool(symbols & DYNAMIC_NAMES) or not all(map(is_side_effect_free_module, modules))

    def get_effect(self, node: ast.AST) -> Effect:
        try:
            return self.analyzer.get_effect(node)
        except RecursionError:
            return Effect.UNKNOWN

    def may_reference(self, names: Iterable[str]) -> bool:
        return self.is_opaque or not self.symbols.isdisjoint(names)

    @functools.cached_property
    def last_writes(self) -> dict[int, SourcePosition]:
        """The position after which each scope writes nothing, by a function's first line, or 0 for the module."""
        script_functions = self.analyzer.functions.keys()
        positions: dict[int, SourcePosition] = {}
        pending: list[tuple[ast.AST, int, SourcePosition | None]] = [(self.script.tree, 0, None)]
        for node, scope, enclosing_end in pending:
            callee = getattr(node, "func", None)
            callee_name = getattr(callee, "id", None) or getattr(callee, "attr", None)
            if callee_name in script_functions or self.get_effect(node) is Effect.UNKNOWN:
                positions[scope] = max(enclosing_end or get_end_position(node), positions.get(scope, (0, 0)))
            if isinstance(node, ast.FunctionDef):
                scope = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                enclosing_end = None
            elif not enclosing_end and may_write_until_end(node):
                line, column = get_end_position(node)
                enclosing_end = line, column + 1
            pending += [(child, scope, enclosing_end) for child in ast.iter_child_nodes(node)]
        return positions

    def is_frame_assigned_last(self) -> bool:
        """Return True if all writes of unknown effect come before an assignment to `frame_current`, and have run."""
        if self.effect is not Effect.UNKNOWN:
            return True
        last_write = max(self.last_writes.values(), default=(0, 0))
        return last_write < self.script.last_frame_assignment and not self.may_write_later()

    def may_write_later(self) -> bool:
        """Return whether the running script can still reach a write of unknown effect, from its current position."""
        if self.effect is not Effect.UNKNOWN:
            return False
        for frame in iterate_script_frames():
            code = frame.f_code
            if not self.script.contains_code(code) or code.co_name in ("<lambda>", "<genexpr>"):
                return True
            _, line, _, column = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
            scope = 0 if code.co_name == "<module>" else code.co_firstlineno
            if (line or 0, column or 0) < self.last_writes.get(scope, (0, 0)):
                return True
        return False


def may_write_until_end(node: ast.AST) -> bool:
    """Return True for a loop, which repeats its writes, or a store, which writes after evaluating its operands."""
    if isinstance(node, ast.Assign):
        return not all(isinstance(target, ast.Name) for target in node.targets)
    return isinstance(node, (ast.For, ast.While, ast.AugAssign, ast.ListComp))


def iterate_script_frames() -> Iterator[types.FrameType]:
    """Yield the frames of the running script and of what it has called, innermost first, except this module's."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals is not globals():
            yield frame
        elif frame.f_code.co_name == "evaluate_script":  # ScriptRun.evaluate_script
            return


# ======================================== Script hooks ========================================
# What is installed while a script runs: attribute hooks that keep transforms current and record writes, and a guard
# around operators. Afterwards, lints report the mistakes that raised no exception.

# ---------------------------------------- Transform updates ----------------------------------------
# Blender gives stale transforms until its depsgraph is updated. An update is slow, evaluates the animation, and frees
# data that a script may hold, so a transform is computed instead where that is possible.

MATRIX_NAMES = {"matrix_world", "matrix_local"}
BOUNDS_NAMES = {"dimensions", "bound_box"}
QUERY_NAMES = {"ray_cast", "closest_point_on_mesh", "convert_space", "camera_fit_coords"}
POSE_NAMES = {"matrix", "matrix_channel", "head", "tail", "center", "vector", "length", "x_axis", "y_axis", "z_axis"}
TRANSFORM_NAMES = {*MATRIX_NAMES, *BOUNDS_NAMES, *QUERY_NAMES, *POSE_NAMES, "world_to_camera_view"}
MAX_COMPARED_VERTICES = 2000  # in a mesh whose bounds are checked with numpy. For more, an update is as fast


@functools.cache
def get_element_types() -> list[type]:
    """Return the types whose instances point into an attribute array. An update can move or free such an array."""
    pattern = re.compile(
        r"Mesh(Vertex|Edge|Polygon|Loop|UVLoop|LoopColor)|\w+AttributeValue|VertexGroupElement|CurvePoint"
    )
    return [getattr(bpy.types, name) for name in dir(bpy.types) if pattern.fullmatch(name)]


def count_element_references() -> int:
    """Each instance holds one reference to its type, so this count rises with the number of live elements."""
    return sum(map(sys.getrefcount, get_element_types()))


def compute_world_matrix(obj: Rna) -> Rna:
    """Return the world matrix of `obj` from its channels and parents, or None if only the depsgraph can compute it."""
    matrix = mathutils.Matrix.Identity(4)
    while obj:
        parent = obj.parent
        if obj.constraints or obj.rigid_body or (obj.animation_data and obj.animation_data.drivers):
            return None
        matrix = obj.matrix_basis @ matrix
        if parent:
            if obj.parent_type != "OBJECT" or (parent.type == "CURVE" and parent.data.use_path):
                return None
            matrix = obj.matrix_parent_inverse @ matrix
        obj = parent
    return matrix


class VerifiedMatrix(NamedTuple):
    """A world matrix that is current while `parent_links` are unchanged and `inputs` equal `input_copies`."""

    # The object and each ancestor, with its parent. Check these first, because the views can dangle.
    parent_links: list[tuple[Rna, Rna]]
    inputs: list[Rna]  # live views of the matrices that it is computed from
    input_copies: list[Rna]
    matrix_world: Rna  # a live view

    @staticmethod
    def from_object(obj: Rna) -> VerifiedMatrix:
        parent_links = [(obj, obj.parent)]
        inputs = [obj.matrix_basis]
        for child, parent in parent_links:
            if parent:
                parent_links.append((parent, parent.parent))
                inputs += [child.matrix_parent_inverse, parent.matrix_basis]
        return VerifiedMatrix(parent_links, inputs, [view.copy() for view in inputs], obj.matrix_world)


def store_world_matrix(obj: Rna, matrix: Rna) -> None:
    """Make `obj.matrix_world` equal to `matrix`. Assigning it also rewrites the channels, so those are restored."""
    stored = obj.matrix_world
    if stored == matrix:
        return
    if all((stored_row - row).length <= 1e-6 * row.length for stored_row, row in zip(stored, matrix)):
        return
    names = ("location", get_rotation_property_name(obj), "scale")
    channels = {name: getattr(obj, name)[:] for name in names}
    obj.matrix_world = matrix
    for name, value in channels.items():
        setattr(obj, name, value)


class TransformUpdater:
    """Makes a transform current before a script reads it, with no other effect that the script could observe.

    A world matrix is computed where possible. Otherwise the depsgraph is updated with the animation frozen, unless the
    script may hold data that an update would free. Then it reads what it would in plain Blender, and gets a warning.
    """

    def __init__(self, analysis: ScriptAnalysis) -> None:
        self.analysis = analysis
        self.verified_matrices: dict[int, VerifiedMatrix] = {}  # by id(obj)
        self.element_loop_sites: set[tuple[int, int]] = set()  # the id of a code object, and an offset in it
        self.initial_element_count = count_element_references()
        self.has_depsgraph = False
        self.has_stale_reads = False
        self.frozen_frame: int | None = None  # assigned to `frame_current`, but not evaluated yet

    def invalidate(self) -> None:
        """Call this before an object may get a constraint, a driver or another type of parent."""
        self.verified_matrices.clear()

    def prepare_read(self, owner: Rna, name: str) -> None:
        """Make the property `name` of `owner`, an object or a pose bone, current."""
        if owner.id_data.is_evaluated or is_inside_handler():
            return
        if name in BOUNDS_NAMES:
            self.record_element_loop_site()
        if isinstance(owner, bpy.types.PoseBone):
            self.update_matrix(owner.id_data)
            self.update_depsgraph()
        elif name in MATRIX_NAMES:
            self.update_matrix(owner)
            if name == "matrix_local" and owner.parent:
                self.update_matrix(owner.parent)
        else:
            self.update_matrix(owner)
            if name in QUERY_NAMES or not self.has_current_bounds(owner):
                self.update_depsgraph()

    def prepare_write(self, owner: Rna, name: str) -> None:
        """Update what an assignment to `name` depends on: the current size, or the transform of the parent."""
        if name in ("dimensions", "matrix"):
            self.prepare_read(owner, name)
        elif name == "matrix_world" and owner.parent:
            self.prepare_read(owner.parent, name)
            if owner.parent_type != "OBJECT":
                self.update_depsgraph()

    def update_matrix(self, obj: Rna) -> None:
        assigns_frame = "frame_current" in self.analysis.symbols
        if assigns_frame and self.is_frame_pending() and self.analysis.is_frame_assigned_last():
            self.update_depsgraph()
        matrix = compute_world_matrix(obj)
        if matrix is None:
            self.update_depsgraph()
            return
        if get_view_layer().depsgraph.id_type_updated("OBJECT") or not obj.visible_get():
            store_world_matrix(obj, matrix)
        if not assigns_frame:
            self.verified_matrices[id(obj)] = VerifiedMatrix.from_object(obj)

    def has_current_bounds(self, obj: Rna) -> bool:
        """Return True if `obj` has no geometry, or is a mesh with no modifiers whose bounds match its vertices."""
        mesh = obj.data
        if obj.type in ("EMPTY", "CAMERA", "LIGHT"):
            return True
        if obj.type != "MESH" or obj.modifiers or mesh.shape_keys or mesh.is_editmode:
            return False
        if not get_view_layer().depsgraph.id_type_updated("MESH"):
            return True
        if self.has_element_references() or not 0 < len(mesh.vertices) <= MAX_COMPARED_VERTICES:
            return False
        corners = np.array(obj.bound_box)
        positions = read_attribute_array(mesh, "position", "vector", "f4", 3)
        return bool(np.array_equal(compute_point_bounds(positions), corners[[0, 6]]))

    def has_element_references(self) -> bool:
        """Return True if the script holds a mesh element, other than in the variable of a loop that has ended."""
        count = count_element_references() - self.initial_element_count
        if not count:
            return False
        script = self.analysis.script
        unused_element_ids = set()
        for frame in iterate_script_frames():
            if frame.f_code.co_filename == script.filename:
                for name, line_ranges in script.loop_local_variables.items():
                    value = frame.f_locals.get(name)
                    if type(value) in get_element_types() and not any(frame.f_lineno in lines for lines in line_ranges):
                        unused_element_ids.add(id(value))
        return count != len(unused_element_ids)

    def record_element_loop_site(self) -> None:
        """Record the calling instruction if it is in a loop over mesh elements, where no update is ever possible."""
        if count_element_references() != self.initial_element_count:
            frame = next(iterate_script_frames())
            script = self.analysis.script
            if script.contains_code(frame.f_code):
                names = [name for loop in script.loops if frame.f_lineno in loop.lines for name in loop.target_names]
                if any(type(frame.f_locals.get(name)) in get_element_types() for name in names):
                    self.element_loop_sites.add((id(frame.f_code), frame.f_lasti))

    def is_frame_pending(self) -> bool:
        """Return True if `frame_current` has been assigned since the last update."""
        return bool(get_view_layer().depsgraph.scene_eval.frame_current_final != get_scene().frame_current_final)

    def update_depsgraph(self) -> None:
        """Update the depsgraph and preserve animated values. If an update is unsafe, record a stale read instead."""
        is_tagged = get_view_layer().depsgraph.id_type_updated
        if self.has_depsgraph or self.has_element_references():
            self.has_stale_reads = self.has_stale_reads or any(map(is_tagged, ("OBJECT", "MESH", "CURVE", "NODETREE")))
            return
        may_evaluate_animation = get_blend_data().actions and (is_tagged("ACTION") or is_tagged("SCENE"))
        if not may_evaluate_animation or (self.is_frame_pending() and self.analysis.is_frame_assigned_last()):
            update_view_layer()
            return
        if self.is_frame_pending():
            self.frozen_frame = get_scene().frame_current
        animated_values = [(channel, value) for channel, value, _ in iterate_animated_values(unkeyed_only=False)]
        update_view_layer()
        for channel, value in animated_values:
            channel.write_value(value)
        update_view_layer()

    def resume_animation(self) -> None:
        """Make Blender's next update evaluate the frame whose animation `update_depsgraph` has frozen."""
        if self.frozen_frame == get_scene().frame_current:
            get_scene().frame_current = self.frozen_frame
        self.frozen_frame = None

    def record_depsgraph_access(self) -> None:
        """Disable further updates: the script has a depsgraph, and so may hold evaluated data."""
        self.has_depsgraph = True
        self.resume_animation()


def is_inside_handler() -> bool:
    """Return True if Blender has called back into Python, in which case it must not be made to update."""
    handlers = itertools.chain.from_iterable(get_handler_lists().values())
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    return any(frame.f_code in codes or frame.f_code.co_filename == "<bpy driver>" for frame in iterate_script_frames())


# ---------------------------------------- Attribute hooks ----------------------------------------
# While a script runs, a few of Blender's types have a `__getattribute__` or `__setattr__` of ours, which passes values
# through unchanged. Mesh elements, BMesh, nodes and Python's own types have none, so loops over them run at full speed.

IMAGE_BUFFER_NAMES = set(
    "pixels scale reload buffers_free pack unpack save resolution colorspace_settings tiles".split()
)
OBSERVED_ASSIGNMENTS = {"name", "diffuse_color", "dimensions", "matrix_world", "parent_type"}
REMOVAL_METHOD_NAMES = ("batch_remove", "orphans_purge")


def install_method(exit_stack: contextlib.ExitStack, struct_type: type, name: str, method: Callable[..., Any]) -> None:
    """Define `method` on `struct_type` until `exit_stack` closes."""
    if name in vars(struct_type):
        exit_stack.callback(setattr, struct_type, name, vars(struct_type)[name])
    else:
        exit_stack.callback(delattr, struct_type, name)
    setattr(struct_type, name, method)


class AttributeHooks:
    """Installs the hooks for one script, and reports attribute accesses to its transaction and TransformUpdater."""

    active: AttributeHooks | None = None

    def __init__(self, transaction: Transaction, analysis: ScriptAnalysis) -> None:
        self.transaction = transaction
        self.analysis = analysis
        self.updater = TransformUpdater(analysis)
        self.thread_id = threading.get_ident()
        self.is_in_callback = False  # running our own code
        self.updates_transforms = False
        self.operator_depth = 0
        self.assigned_names: set[str] = set()

    def is_script_running(self) -> bool:
        return change_tracker.actor is ChangeSource.MUTATING_CALL and threading.get_ident() == self.thread_id

    def enter_operator(self) -> None:
        """Suspend transform updates until `exit_operator`. An operator can change any object, or update the scene."""
        self.updater.invalidate()
        self.updater.resume_animation()
        self.operator_depth += 1

    def exit_operator(self) -> None:
        self.operator_depth -= 1

    def notify(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Call `callback`, unless the access comes from our own code or another thread."""
        if self.is_in_callback or not self.is_script_running() or sys._getframe(2).f_globals is globals():
            return
        self.is_in_callback = True
        try:
            callback(*arguments)
        finally:
            self.is_in_callback = False

    def install(self, exit_stack: contextlib.ExitStack) -> None:
        patch_attributes(exit_stack, AttributeHooks, active=self)
        may_be_stale = self.analysis.effect is not Effect.NONE or not change_tracker.are_all_objects_visible()
        if may_be_stale and self.analysis.may_reference(TRANSFORM_NAMES):
            self.install_transform_hooks(exit_stack)
        if self.analysis.effect is Effect.UNKNOWN:
            self.install_write_hooks(exit_stack)
        exit_stack.callback(self.updater.resume_animation)

    def hook_reads(
        self,
        exit_stack: contextlib.ExitStack,
        struct_type: type,
        callback: Callable[..., object],
        names: Container[str] | None,
    ) -> None:
        """Call `callback(struct, name)` before one of `names`, or any if None, is read from a `struct_type`."""
        get_attribute: Any = struct_type.__getattribute__

        def read_attribute(struct: Rna, name: str) -> Any:
            if names is None or name in names:
                self.notify(callback, struct, name)
            return get_attribute(struct, name)

        install_method(exit_stack, struct_type, "__getattribute__", read_attribute)

    def install_transform_hooks(self, exit_stack: contextlib.ExitStack) -> None:
        get_attribute: Any = bpy.types.Object.__getattribute__
        verified_matrices = self.updater.verified_matrices
        element_loop_sites = self.updater.element_loop_sites
        names = {*MATRIX_NAMES, *BOUNDS_NAMES, *QUERY_NAMES, "constraints", "driver_add"}

        def read_object_attribute(obj: Rna, name: str) -> Any:
            """Work as `hook_reads` does, with a fast path for a vertex loop that reads an unchanged object."""
            if name not in names:
                return get_attribute(obj, name)
            if id(obj) in verified_matrices:
                parent_links, inputs, input_copies, matrix_world = verified_matrices[id(obj)]
                for child, parent in parent_links:
                    if get_attribute(child, "parent") is not parent:
                        break
                else:
                    if name == "matrix_world" and inputs == input_copies:
                        return matrix_world
                    frame = sys._getframe(1)
                    if (id(frame.f_code), frame.f_lasti) in element_loop_sites and inputs == input_copies:
                        return get_attribute(obj, name)
            self.notify(self.on_transform_read, obj, name)
            return get_attribute(obj, name)

        if self.analysis.may_reference(TRANSFORM_NAMES - POSE_NAMES):
            install_method(exit_stack, bpy.types.Object, "__getattribute__", read_object_attribute)
        self.hook_reads(exit_stack, bpy.types.PoseBone, self.on_transform_read, POSE_NAMES)
        self.hook_reads(exit_stack, bpy.types.Context, self.on_depsgraph_read, {"evaluated_depsgraph_get"})
        self.hook_reads(exit_stack, bpy.types.ViewLayer, self.on_depsgraph_read, {"depsgraph", "update"})
        self.hook_writes(exit_stack, bpy.types.PoseBone, self.on_transform_write, lambda _, name: name == "matrix")
        self.updates_transforms = True

    def hook_writes(
        self,
        exit_stack: contextlib.ExitStack,
        struct_type: type,
        callback: Callable[..., object],
        is_relevant: Callable[[Rna, str], bool] | None = None,
    ) -> None:
        """Call `callback(struct, name, value)` before an attribute of a `struct_type` is assigned."""
        set_attribute: Any = bpy.types.bpy_struct.__setattr__

        def write_attribute(struct: Rna, name: str, value: Any) -> None:
            if is_relevant is None or is_relevant(struct, name):
                if name in ("matrix", "matrix_world") and type(value) is mathutils.Matrix:
                    value = value.copy()  # it may be a view of a matrix that `callback` updates
                self.notify(callback, struct, name, value)
            set_attribute(struct, name, value)

        install_method(exit_stack, struct_type, "__setattr__", write_attribute)

    def install_write_hooks(self, exit_stack: contextlib.ExitStack) -> None:
        get_attribute: Any = bpy.types.bpy_struct.__getattribute__
        last_uid = max(map(max, self.transaction.begin().snapshot.names.values()))  # a new datablock's is higher
        assigned = self.transaction.assigned_properties

        def is_relevant(datablock: Rna, name: str) -> bool:
            if name in OBSERVED_ASSIGNMENTS:
                return True
            uid = get_attribute(datablock, "session_uid")
            return uid <= last_uid and name not in assigned.get(uid, ())

        self.hook_writes(exit_stack, bpy.types.ID, self.on_datablock_write, is_relevant)
        for id_type in (bpy.types.Image, bpy.types.Brush, bpy.types.Palette):
            self.hook_writes(exit_stack, id_type, self.on_datablock_write)
        self.hook_reads(exit_stack, bpy.types.Image, self.transaction.watch_image, IMAGE_BUFFER_NAMES)
        data_names = {"images", *TOOL_DATA_COLLECTIONS, *REMOVAL_METHOD_NAMES}
        self.hook_reads(exit_stack, bpy.types.BlendData, self.on_data_read, data_names)
        for struct_type in (bpy.types.Scene, bpy.types.Context):
            self.hook_reads(exit_stack, struct_type, self.on_tool_read, {"tool_settings", "cursor", "path_resolve"})
        for tool_type in (bpy.types.Brush, bpy.types.Palette):
            self.hook_reads(exit_stack, tool_type, self.on_tool_read, None)
        for name in ("register", "unregister"):
            wrapper = self.wrap_timer_function(getattr(bpy.app.timers, name))
            patch_attributes(exit_stack, bpy.app.timers, **{name: wrapper})

    def wrap_timer_function(self, timer_function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(timer_function)
        def call_timer_function(function: Callable[..., Any], **options: Any) -> Any:
            if hooks := AttributeHooks.active:  # not `self`: a later script may call a stored reference to this wrapper
                hooks.notify(hooks.transaction.watch_timer, function)
            return timer_function(function, **options)

        return call_timer_function

    def on_data_read(self, _data: Rna, name: str) -> None:
        """Capture brushes and painted images before the script can remove one: undo does not restore them fully."""
        if name != "images":
            self.transaction.watch_store(BrushStore)
        if name not in TOOL_DATA_COLLECTIONS and self.analysis.may_reference(["remove", *REMOVAL_METHOD_NAMES]):
            self.transaction.watch_painted_images()

    def on_tool_read(self, owner: Rna, _name: str) -> None:
        is_brush = isinstance(owner, (bpy.types.Brush, bpy.types.Palette))
        self.transaction.watch_store(BrushStore if is_brush else ToolSettingsStore)

    def on_transform_read(self, owner: Rna, name: str) -> None:
        if name in ("constraints", "driver_add"):
            self.updater.invalidate()
        elif not self.operator_depth:
            self.updater.prepare_read(owner, name)

    def on_depsgraph_read(self, _owner: Rna, name: str) -> None:
        if name == "update":
            self.updater.resume_animation()
        elif not self.operator_depth:
            self.updater.record_depsgraph_access()

    def on_transform_write(self, owner: Rna, name: str, _value: Any) -> None:
        if name == "parent_type":
            self.updater.invalidate()
        elif self.updates_transforms and not self.operator_depth:
            self.updater.prepare_write(owner, name)

    def on_datablock_write(self, datablock: Rna, name: str, value: Any) -> None:
        """Record the assignment for `changes`: the depsgraph tags neither unused data nor every property."""
        if name in ("frame_current", "tag"):
            return
        if isinstance(datablock, bpy.types.Object):
            self.on_transform_write(datablock, name, value)
        if isinstance(datablock, bpy.types.Image):
            self.transaction.watch_image(datablock, name)
        elif isinstance(datablock, (bpy.types.Brush, bpy.types.Palette)):
            self.transaction.watch_store(BrushStore)
        elif name == "name" and not self.operator_depth:
            self.assigned_names.add(str(value))
        is_unchanged = isinstance(value, (int, float, str)) and getattr(datablock, name, None) == value
        if name != "pixels" and not is_unchanged:
            self.transaction.record_assignment(datablock, name)


# ---------------------------------------- Output capture ----------------------------------------


class OutputBuffer(io.RawIOBase):
    """The raw stream of sys.stdout or sys.stderr. Its size is bounded, so that a print loop cannot exhaust memory."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.data = bytearray()
        self.dropped_bytes = 0
        self.is_capturing = True

    def install(self, exit_stack: contextlib.ExitStack) -> None:
        """Replace the stream `sys.<name>` until `exit_stack` closes."""
        raw_stream: Any = self
        text_stream = io.TextIOWrapper(raw_stream, "utf-8", "backslashreplace", "", write_through=True)
        patch_attributes(exit_stack, sys, **{self.name: text_stream})
        exit_stack.callback(setattr, self, "is_capturing", False)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if not self.is_capturing:  # a logging handler keeps its stream after the call that created it
            getattr(sys, self.name).write(bytes(data).decode(errors="replace"))
            return len(data)
        self.data += data
        if len(self.data) > 2 * MAX_MESSAGE_BYTES:
            truncated = truncate_middle(self.data.decode("latin-1"), MAX_MESSAGE_BYTES)  # one character per byte
            self.dropped_bytes += len(self.data) - len(truncated)
            self.data = bytearray(truncated, "latin-1")
        return len(data)

    def get_text(self) -> str:
        return self.data.decode(errors="replace")

    @contextlib.contextmanager
    def keep_only_diagnostics(self) -> Iterator[None]:
        """Discard the output of the block, except warnings and errors. Importers and exporters log their progress."""
        start = len(self.data)
        try:
            yield
        finally:
            lines = self.data[start:].splitlines(keepends=True)
            diagnostics = [line for line in lines if re.search(rb"(?i)warn|error|fail", line)]
            self.data[start:] = b"".join(line for line in diagnostics if b"is not available because" not in line)


@contextlib.contextmanager
def capture_output(output_buffers: Sequence[OutputBuffer]) -> Iterator[None]:
    """Redirect output to `output_buffers`, provide an empty standard input, and ignore deprecation warnings."""
    with contextlib.ExitStack() as exit_stack, python_warnings.catch_warnings():
        python_warnings.simplefilter("ignore", DeprecationWarning)
        patch_attributes(exit_stack, sys, stdin=io.StringIO())
        for output_buffer in output_buffers:
            output_buffer.install(exit_stack)
        yield


# ---------------------------------------- Operator guard ----------------------------------------
# Every operator call of a running script goes through OperatorGuard. It prevents mistakes, and is not a sandbox.

RESET_OPERATORS = ("wm.read_homefile", "wm.read_factory_settings")
BLOCKED_OPERATORS = {  # with the reason or the alternative
    **dict.fromkeys(
        ("wm.read_factory_userpref", "wm.read_userpref"),
        "it would reset the user's preferences and close this connection. Set single values in bpy.context.preferences",
    ),
    **dict.fromkeys(("wm.quit_blender", "wm.window_close"), "it would exit Blender. Save, and let the user quit"),
    **dict.fromkeys(("ed.undo", "ed.redo", "ed.undo_history", "ed.undo_redo"), "use the blender_undo tool"),
}
OPEN_OPERATORS = ("wm.open_mainfile", "wm.revert_mainfile", "wm.recover_last_session", "wm.recover_auto_save")
SAVE_OPERATORS = ("wm.save_mainfile", "wm.save_as_mainfile")
# Operators that change no image buffer and no brush. Before any other, those are captured.
GEOMETRY_OPERATORS = compile_name_pattern("(anim|armature|curve|material|mesh|pose|transform|uv).* object.(?!*bake)*")
OBJECT_SELECTION_OPERATORS = re.compile(
    r"object\.(delete|join|duplicate\w*|transform_apply|origin_set|shade_\w+|parent_set|convert)$|transform\."
)
ELEMENT_SELECTION_OPERATORS = re.compile(
    r"mesh\.(extrude_\w+|bevel|inset|subdivide|delete|dissolve_\w+|fill|remove_doubles|normals_make_consistent|"
    r"flip_normals|bridge_edge_loops|quads_convert_to_tris)$|uv\.(unwrap|smart_project|cube_project)$|transform\."
)


class OperatorGuard:
    """Checks the operator calls and the .blend writes of one script, and collects warnings about them."""

    active: OperatorGuard | None = None

    def __init__(self, hooks: AttributeHooks, output_buffers: Sequence[OutputBuffer]) -> None:
        self.hooks = hooks
        self.transaction = hooks.transaction
        self.output_buffers = output_buffers
        self.context_override = contextlib.ExitStack()
        self.recovery_path = ""  # the copy of the unsaved work that opening a file has discarded
        self.warnings: list[str] = []
        self.degree_arguments: dict[str, float] = {}  # angles that are likely in degrees, by operator parameter
        self.started_in_edit_mode = get_object_mode() == "EDIT"
        self.has_selected = False  # so that "select all, then delete" in an empty scene gets no warning

    def install(self, exit_stack: contextlib.ExitStack) -> None:
        lookup_operator = get_operator_lookup()
        libraries_type = bpy.types.BlendDataLibraries
        write_library = vars(libraries_type)["write"]

        def lookup_guarded_operator(module: str, name: str) -> GuardedOperator:
            assert lookup_operator
            run_guarded = functools.partial(call_operator, f"{module}.{name}".lower())
            return GuardedOperator(lookup_operator(module, name), run_guarded)

        def write_library_guarded(filepath: Any, *arguments: Any, **options: Any) -> None:
            path = resolve_path(os.fsdecode(filepath))
            self.check_save_target(path, is_copy=True)
            with replace_verified(path), contextlib.ExitStack() as unguarded:
                install_method(unguarded, libraries_type, "write", write_library)
                get_blend_data().libraries.write(path, *arguments, **options)
            self.transaction.call.client.record_written_file(path)

        patch_attributes(exit_stack, OperatorGuard, active=self)
        if lookup_operator:
            patch_attributes(exit_stack, bpy.ops, **{OPERATOR_LOOKUP_NAME: lookup_guarded_operator})
        if self.hooks.analysis.effect is Effect.UNKNOWN:
            install_method(exit_stack, libraries_type, "write", write_library_guarded)
        exit_stack.enter_context(self.context_override)
        self.context_override.enter_context(override_window_context(use_viewport=True))

    def run_operator(self, name: str, bpy_operator: Rna, arguments: Sequence[Any], options: Json) -> Any:
        arguments = [item for item in arguments if not isinstance(item, int)]  # True would push an undo step
        if name in BLOCKED_OPERATORS:
            raise ToolError(f"bpy.ops.{name} is refused: {BLOCKED_OPERATORS[name]}.")
        if name == "ed.undo_push":
            return {"FINISHED"}  # the whole call is one step
        is_nested = bool(self.hooks.operator_depth)
        self.hooks.enter_operator()
        try:
            if name in RESET_OPERATORS:
                return self.reset_file(name, options)
            if name in OPEN_OPERATORS:
                return self.open_file(lambda: bpy_operator(*arguments, **options))
            if name in SAVE_OPERATORS:
                return self.save_file(bpy_operator, arguments, options)
            self.prepare_transaction(name)
            if is_nested:
                return bpy_operator(*arguments, **options)
            return self.run_checked(name, bpy_operator, arguments, options)
        finally:
            self.hooks.exit_operator()

    def prepare_transaction(self, name: str) -> None:
        """Capture the state that the operator `name` can change."""
        if READ_ONLY_OPERATORS.fullmatch(name):
            self.transaction.call.check_preconditions()
            return
        self.transaction.begin(may_change_undetectably=not DETECTABLE_OPERATORS.fullmatch(name))
        if GEOMETRY_OPERATORS.fullmatch(name) or DETECTABLE_OPERATORS.fullmatch(name):
            self.transaction.watch_store(ToolSettingsStore)
        else:
            self.transaction.watch_all()

    def run_checked(self, name: str, bpy_operator: Rna, arguments: Sequence[Any], options: Json) -> Any:
        """Call an operator, and warn if it has no effect."""
        if name == "object.camera_add" and options.get("align") != "VIEW":
            options.setdefault("rotation", (0, 0, 0))  # the default is the rotation of the 3D view in our context
        missing_selection = self.describe_missing_selection(name)
        self.check_arguments(name, options)
        with contextlib.ExitStack() as exit_stack:
            if "export" in name or "import" in name:
                for output_buffer in self.output_buffers:
                    exit_stack.enter_context(output_buffer.keep_only_diagnostics())
            if "export" in name:
                exit_stack.enter_context(preserve_unkeyed_edits(mute_fcurves=False))
            status = bpy_operator(*arguments, **options)
        if missing_selection:
            self.warnings.append(f"bpy.ops.{name} had no effect: {missing_selection}.")
        elif "CANCELLED" in status and not re.search(r"select|mode_set|object\.delete|purge", name):
            hint = get_context_hint(name.partition(".")[0])
            self.warnings.append(f"bpy.ops.{name} was cancelled and had no effect. {hint}")
        if name in ("object.mode_set", "object.editmode_toggle"):
            self.started_in_edit_mode = False
        return status

    def describe_missing_selection(self, name: str) -> str:
        """Return a warning if the operator `name` needs a selection and there is none, or else ""."""
        if OBJECT_SELECTION_OPERATORS.match(name) and bpy.context.mode == "OBJECT" and not bpy.context.selected_objects:
            is_clearing_scene = name == "object.delete" and self.has_selected
            return "" if is_clearing_scene else "no object is selected, so call obj.select_set(True) first"
        if ELEMENT_SELECTION_OPERATORS.match(name) and bpy.context.mode == "EDIT_MESH":
            if not any(obj.data.total_vert_sel for obj in get_view_layer().objects if obj.mode == "EDIT"):
                return "no vertex is selected, so call bpy.ops.mesh.select_all(action='SELECT') or select some first"
        return ""

    def check_arguments(self, name: str, options: Json) -> None:
        if name.startswith("object.select_"):
            self.has_selected = options.get("action") != "DESELECT"
        for parameter, value in options.items():
            if parameter in ("rotation", "angle", "angle_limit") or (name, parameter) == ("transform.rotate", "value"):
                components: Any = value if isinstance(value, (tuple, list, *get_math_types())) else [value]
                for angle in filter(is_likely_degrees, components):
                    self.degree_arguments.setdefault(f"`{parameter}` of bpy.ops.{name}", angle)
        if self.started_in_edit_mode and name.startswith("mesh.primitive_") and get_object_mode() == "EDIT":
            self.warnings.append(
                f"{get_view_layer().objects.active.name!r} was in Edit Mode, so the primitive was added to its mesh: "
                "for a new object, undo and call bpy.ops.object.mode_set(mode='OBJECT') first."
            )

    def check_save_target(self, path: str, is_copy: bool) -> None:
        """Raise ToolError if writing to `path` could destroy data that this client has not written."""
        call = self.transaction.call
        reject_backup_path(path)
        if not call.client.is_last_writer(path) or is_open_file(path):
            conflict = describe_save_conflict(path, is_copy)
            if conflict:
                raise ToolError(f"Not saved: {conflict}. To replace it, call blender_save with overwrite=true.")
        recorded_path = call.request.recorded_filepath
        if recorded_path is not None and is_open_file(path) and not self.transaction.opened_file:
            if not call.client.is_last_writer(path) and not is_same_file(path, recorded_path):
                raise ToolError(f"Not saved: {path} is open, but the recorded call did not save that file.")

    @uninterruptible
    def save_file(self, bpy_operator: Rna, arguments: Sequence[Any], options: Json) -> Any:
        call = self.transaction.call
        call.check_preconditions()
        is_copy = bool(options.get("copy"))
        path = resolve_path(os.fsdecode(options["filepath"])) if options.get("filepath") else bpy.data.filepath
        if not path:
            return bpy_operator(*arguments, **options)  # which reports that the scene is untitled
        self.check_save_target(path, is_copy)
        if not is_copy and (self.transaction.before or get_dirty_images()):
            self.transaction.watch_painted_images()  # the save packs them
        update_view_layer()
        status = {"FINISHED"}
        with change_tracker.attribute_changes_to(ChangeSource.READ_ONLY_CALL), save_verified(path, is_copy):
            image_undo_guard.record_edit_steps(has_edit=True)
            status = bpy_operator(*arguments, **({"relative_remap": True} | options | {"filepath": path}))
        call.client.record_written_file(path)
        if not is_copy:
            self.transaction.record_save(self.hooks.analysis.may_write_later())
        return status

    def reset_file(self, name: str, options: Json) -> Any:
        """Load the startup scene for the reset operator `name`, without resetting preferences or this connection."""
        if self.has_unsaved_work():
            raise ToolError(
                f"bpy.ops.{name} is refused: it would discard the open scene, which has unsaved work. "
                "For an empty scene use bpy.data.batch_remove([*bpy.data.objects, *bpy.data.collections])."
            )
        is_factory = name == "wm.read_factory_settings" or bool(options.get("use_factory_startup"))
        is_empty = bool(options.get("use_empty"))
        return self.open_file(
            lambda: bpy.ops.wm.read_homefile(use_empty=is_empty, use_factory_startup=is_factory, load_ui=False)
        )

    def has_unsaved_work(self) -> bool:
        transaction = self.transaction
        if transaction.opened_file:
            return False  # any unsaved change is from this script, which has chosen to discard it
        if transaction.before is None:
            change_tracker.detect_external_changes(force_snapshot=True)
            return change_tracker.has_unsaved_work()
        had_unsaved_work = transaction.was_unsaved or change_tracker.changed_since_save
        return had_unsaved_work or bool(get_dirty_images()) or transaction.has_changes_since_save()

    @uninterruptible
    def open_file(self, load: Callable[[], Any]) -> Any:
        """Call `load`, which opens a file, after writing a recovery copy of any unsaved work."""
        self.transaction.call.check_preconditions()
        self.context_override.close()  # loading a file frees the window that it refers to
        load_count = len(change_tracker.load_client_ids)
        try:
            with override_window_context(), contextlib.ExitStack() as exit_stack:
                if self.has_unsaved_work():
                    with change_tracker.attribute_changes_to(ChangeSource.READ_ONLY_CALL):
                        self.recovery_path = checkpoint_store.write_recovery_copy()
                patch_attributes(exit_stack, OperatorGuard, active=None)
                return load()
        finally:
            self.context_override.enter_context(override_window_context(use_viewport=True))
            if len(change_tracker.load_client_ids) != load_count:
                self.transaction.record_open()
                self.started_in_edit_mode = get_object_mode() == "EDIT"
                if self.hooks.analysis.effect is not Effect.NONE:
                    self.transaction.begin(self.hooks.analysis.may_write_later())


def call_operator(name: str, bpy_operator: Rna, /, *arguments: Any, **options: Any) -> Any:
    """Call an operator through the guard of the running script. A handler or a timer may call it when there is none."""
    guard = OperatorGuard.active
    if guard and guard.hooks.is_script_running():
        return guard.run_operator(name, bpy_operator, arguments, options)
    return bpy_operator(*arguments, **options)


def is_likely_degrees(angle: object) -> bool:
    """Return True if `angle` is a round number greater than 2 pi, which is an unlikely value in radians."""
    return isinstance(angle, (int, float)) and 10 <= abs(angle) <= 1440 and (angle % 5 == 0 or angle % 22.5 == 0)


# ---------------------------------------- Lints ----------------------------------------
# Mistakes that raise no exception. Each warning is one sentence that includes the fix, and concerns only what this
# call has changed.

MODIFIER_TARGETS = dict.fromkeys(("ARMATURE", "CURVE", "DATA_TRANSFER", "HOOK", "LATTICE", "MESH_DEFORM"), "object")
MODIFIER_TARGETS |= {"BOOLEAN": "object", "SHRINKWRAP": "target", "SURFACE_DEFORM": "target", "NODES": "node_group"}
NON_COLOR_INPUTS = ("Roughness", "Metallic", "Height")
ANGLE_NAMES = ("spot_size", "angle", "angle_limit", "split_angle", "sun_elevation", "sun_rotation")
MAX_LINTED_DATABLOCKS = 500  # of each type
MAX_WARNINGS_PER_LINT = 3


class LintContext:
    """The datablocks that one script has added or edited, and the symbols in its source."""

    def __init__(self, hooks: AttributeHooks, change_set: ChangeSet) -> None:
        self.before = hooks.transaction.begin().snapshot
        self.after = change_set.after.snapshot
        self.analysis = hooks.analysis
        self.assigned = hooks.transaction.assigned_properties
        self.assigned_names = hooks.assigned_names
        self.edited_uids = change_set.confirmed_uids | change_set.tagged_uids
        self.datablocks_by_type: dict[str, list[Rna]] = {}

    def is_new(self, datablock: Rna) -> bool:
        return datablock.session_uid not in self.before.names.get(get_data_collection_name(datablock), ())

    def list_datablocks(self, data_type: str) -> list[Rna]:
        """Return the added and edited local datablocks in `bpy.data.<data_type>`, at most MAX_LINTED_DATABLOCKS."""
        if data_type not in self.datablocks_by_type:
            before = self.before.names.get(data_type, {})
            after = self.after.names.get(data_type, {})
            added = set() if after is before else after.keys() - before.keys()
            uids = sorted(added | (after.keys() & self.edited_uids))[:MAX_LINTED_DATABLOCKS]
            if len(uids) > 20:  # each lookup by name is a linear search
                by_uid = dict(zip(after, getattr(bpy.data, data_type).values()))
                datablocks = [by_uid[uid] for uid in uids]
            else:
                datablocks = [DatablockKey(data_type, after[uid], None).resolve() for uid in uids]
            self.datablocks_by_type[data_type] = [item for item in datablocks if item and not item.library]
        return self.datablocks_by_type[data_type]

    def is_referenced(self, *symbols: str) -> bool:
        """Return whether the script contains one of `symbols`. If not, a problem with them predates the script."""
        return not self.analysis.symbols.isdisjoint(symbols)

    def was_assigned(self, datablock: Rna, name: str) -> bool:
        return name in self.assigned.get(datablock.session_uid, ())


def list_object_and_pose_bones(obj: Rna) -> list[Rna]:
    return [obj, *(obj.pose.bones if obj.pose else ())]


def find_unlinked_data(context: LintContext) -> Iterator[str]:
    for data_type, member in (("objects", "objects"), ("collections", "children")):
        unlinked = [item.name for item in context.list_datablocks(data_type) if not item.users and context.is_new(item)]
        if unlinked:
            remedy = f"call bpy.context.scene.collection.{member}.link()"
            yield f"{summarize_names(unlinked)} ({data_type}) is not linked to a scene: {remedy}."


def find_missing_targets(context: LintContext) -> Iterator[str]:
    for obj in context.list_datablocks("objects"):
        for modifier in obj.modifiers:
            target = MODIFIER_TARGETS.get(modifier.type)
            if getattr(modifier, "operand_type", "") == "COLLECTION":
                target = "collection"
            if target and not getattr(modifier, target) and context.is_referenced(modifier.type):
                yield f"The modifier {modifier.name!r} on {obj.name!r} has no effect until its `{target}` is set."
        for owner in list_object_and_pose_bones(obj):
            for constraint in owner.constraints:
                needs_target = hasattr(constraint, "target") and constraint.type not in ("IK", "PIVOT", "ACTION")
                if needs_target and not constraint.target and context.is_referenced(constraint.type):
                    name = constraint.name
                    yield f"The constraint {name!r} on {owner.name!r} has no effect until its `target` is set."


def find_unused_slots(context: LintContext) -> Iterator[str]:
    if not (context.is_referenced("materials") and context.is_referenced("append")):
        return
    for mesh in context.list_datablocks("meshes"):
        if len(mesh.materials) < 2 or mesh.is_editmode:
            continue
        used_indices = set(np.unique(read_attribute_array(mesh, "material_index", "value", "i4")).tolist()) or {0}
        used_materials = {mesh.materials[index] for index in used_indices if index < len(mesh.materials)}
        last_material = mesh.materials[-1]
        if last_material and last_material not in used_materials and len(mesh.polygons) and len(used_indices) == 1:
            users = [obj for obj in get_blend_data().objects if obj.data == mesh]
            modifier_types = {modifier.type for obj in users for modifier in obj.modifiers}
            if not modifier_types & {"NODES", "SOLIDIFY", "WIREFRAME"}:  # these can assign faces to another slot
                yield (
                    f"No face of {users[0].name if users else mesh.name!r} uses the slot of {last_material.name!r}: "
                    "assign mesh.materials[0] instead of appending, or set the faces' material_index."
                )


def find_unrendered_colors(context: LintContext) -> Iterator[str]:
    for material in context.list_datablocks("materials"):
        if context.was_assigned(material, "diffuse_color") and is_rendered_with_nodes(material):
            rendered_color = estimate_material_color(material)[:3]
            is_default_gray = len(material.node_tree.links) == 1 and np.allclose(rendered_color, 0.8)
            is_shader_unchanged = is_default_gray or not context.is_referenced("node_tree")
            if is_shader_unchanged and not np.allclose(material.diffuse_color[:3], rendered_color, atol=0.02):
                name = material.name
                yield f"Only the viewport color of {name!r} was set, which renders ignore: set its Base Color."


def find_ineffective_nodes(context: LintContext) -> Iterator[str]:
    if not context.is_referenced("nodes"):
        return
    for material in filter(is_rendered_with_nodes, context.list_datablocks("materials")):
        name = material.name
        rendered_nodes = get_rendered_nodes(material)
        for node in material.node_tree.nodes:
            if node not in rendered_nodes:
                if context.is_referenced(node.bl_idname) and is_configured_shader(node):
                    yield f"The shader {node.name!r} of {name!r} is not connected to the active output: link it."
            elif node.type == "BSDF_PRINCIPLED" and context.is_referenced("Emission Color"):
                color = node.inputs["Emission Color"]
                strength = node.inputs["Emission Strength"]
                if not strength.default_value and not strength.is_linked and 0 < sum(color.default_value[:3]) < 3:
                    yield f"{name!r} emits no light, because its Emission Strength is 0: increase it."
            elif node.type == "TEX_IMAGE" and context.is_referenced(node.bl_idname) and is_data_read_as_color(node):
                remedy = "set its colorspace_settings.name = 'Non-Color'"
                yield f"{name!r} reads the data map {node.image.name!r} as sRGB: {remedy}."


def is_rendered_with_nodes(material: Rna) -> bool:
    is_workbench = get_scene().render.engine == "BLENDER_WORKBENCH"
    return bool(get_node_tree(material)) and not material.is_grease_pencil and not is_workbench


def is_configured_shader(node: Rna) -> bool:
    """Return True for a shader node, except the default node of a new material with no input changed."""
    if not node.outputs or node.outputs[0].type != "SHADER":
        return False
    return node.name != "Principled BSDF" or "inputs" in describe_node(node, node.id_data)


def is_data_read_as_color(node: Rna) -> bool:
    """Return True if the image texture `node` is sRGB, and is linked only to inputs that take non-color data."""
    links = node.outputs["Color"].links
    is_data_link = [link.to_node.type == "NORMAL_MAP" or link.to_socket.name in NON_COLOR_INPUTS for link in links]
    return bool(node.image and node.image.colorspace_settings.name == "sRGB" and is_data_link and all(is_data_link))


def find_degree_angles(context: LintContext, operator_angles: dict[str, float]) -> Iterator[str]:
    rotations: dict[str, float] = {}
    for obj in context.list_datablocks("objects"):
        if context.is_new(obj) or context.is_referenced("rotation_euler"):
            for owner in list_object_and_pose_bones(obj):
                for angle in filter(is_likely_degrees, owner.rotation_euler):
                    rotations.setdefault(owner.name, angle)
    angles = dict(operator_angles)
    if rotations:
        angles = {f"The rotation of {summarize_names(list(rotations))}": next(iter(rotations.values()))}
    if context.is_referenced(*ANGLE_NAMES):
        for node in context.analysis.script.nodes:
            if isinstance(node, ast.Assign) and (name := getattr(node.targets[0], "attr", "")) in ANGLE_NAMES:
                if is_likely_degrees(angle := getattr(node.value, "value", 0.0)):
                    angles[name] = angle
    for subject, angle in angles.items():
        yield f"{subject} is {angle:g}, which is interpreted as radians: for degrees, use math.radians({angle:g})."


def find_name_collisions(context: LintContext) -> Iterator[str]:
    for data_type in ("objects", "materials", "collections"):
        before = context.before.names.get(data_type, {})
        after = context.after.names.get(data_type, {})
        if after is before:
            continue
        existing_names = set(before.values())
        for name in [name for uid, name in after.items() if before.get(uid) != name]:
            base_name = re.sub(r"\.\d{3,}$", "", name)
            if base_name != name and base_name in existing_names and name not in context.assigned_names:
                existing_names.remove(base_name)
                if base_name in context.assigned_names or may_create_named_datablock(context.analysis, data_type):
                    remedy = "look it up by that name"
                    yield f"{base_name!r} already exists in bpy.data.{data_type}, so this one is {name!r}: {remedy}."


def may_create_named_datablock(analysis: ScriptAnalysis, data_type: str) -> bool:
    """Return whether a name suffix comes from `bpy.data.<data_type>.new`, not a copy, a primitive or an import."""
    owners = [node.value for node in analysis.nodes if isinstance(node, ast.Attribute) and node.attr == "new"]
    calls_new = any(isinstance(owner, ast.Attribute) and owner.attr == data_type for owner in owners)
    return calls_new and not any(re.match(r"copy$|duplicate|import_|\w+_import$", name) for name in analysis.symbols)


def collect_lint_warnings(guard: OperatorGuard, change_set: ChangeSet) -> list[str]:
    context = LintContext(guard.hooks, change_set)
    lint_results = [
        find_unlinked_data(context),
        find_missing_targets(context),
        find_unused_slots(context),
        find_unrendered_colors(context),
        find_ineffective_nodes(context),
        find_degree_angles(context, guard.degree_arguments),
        find_name_collisions(context),
    ]
    return [warning for warnings in lint_results for warning in itertools.islice(warnings, MAX_WARNINGS_PER_LINT)]


# ======================================== Script execution (audit) ========================================
# blender_exec, which runs the agent's script with `exec`, unrestricted. This section also reads script files, and
# installs a signal handler for the duration of a script, to interrupt it.

# ---------------------------------------- Script namespaces ----------------------------------------
# All scripts of one client run in one namespace, so functions keep their identity and see the current globals. Before a
# script runs, the variables that it could read are checked, and those that refer to Blender's data are removed.

LAST_OUTPUT = "last_output"  # the variable that holds a result and output that were truncated
PER_SCRIPT_VARIABLES = ("result", "args", "__doc__", "__annotations__")
CALLBACK_NAME_PATTERN = re.compile(r"handler|timers|register|driver_namespace|subscribe_rna|^props$")


def pickle_value(value: Any) -> bytes | None:
    """Return a deep copy of plain data as a pickle, or None if it has another type or is too large."""

    def reduce_math_value(item: Rna) -> tuple[Any, ...]:
        order = [item.order] if isinstance(item, mathutils.Euler) else []
        return create_math_value, (type(item).__name__, to_nested_tuple(item), *order)

    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.dispatch_table = {**copyreg.dispatch_table, **dict.fromkeys(get_math_types(), reduce_math_value)}
    try:
        pickler.dump(value)
    except Exception:  # a value's own pickling methods can raise any exception
        return None
    return buffer.getvalue() if buffer.tell() <= 4 * MAX_MESSAGE_BYTES else None


def create_math_value(type_name: str, *arguments: Any) -> Any:
    return getattr(mathutils, type_name)(*arguments)


def is_transient(value: Any) -> bool:
    """Return True if `value` points into Blender's memory, which an undo can free."""
    value_type = type(value)  # `isinstance` raises for a datablock that has been removed
    if issubclass(value_type, get_math_types()):
        return value.owner is not None or bool(value.is_wrapped)
    if issubclass(value_type, (bpy.types.bpy_struct, bpy.types.bpy_prop)):
        return value is not bpy.data and value is not bpy.context
    is_wrapper = re.match(r"BM(?!eshOp)|bpy_(func|prop)|IDProperty|GeometrySet", value_type.__name__)
    return value_type.__module__ != "__main__" and bool(is_wrapper)


def is_datablock(value: Any) -> bool:
    """Return True for an ID. Blender invalidates a reference to a freed ID, but not one to a struct within it."""
    return issubclass(type(value), bpy.types.ID)


def collect_global_names(codes: Iterable[types.CodeType]) -> set[str]:
    instructions = itertools.chain.from_iterable(map(dis.get_instructions, codes))
    return {instruction.argval for instruction in instructions if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def list_referents(value: Any) -> list[Any]:
    """Return the values that `value` holds, without following modules, globals or other modules' classes."""
    value_type = type(value)
    if value_type is types.FunctionType:
        return [value.__defaults__, value.__kwdefaults__, value.__closure__, value.__dict__]
    if issubclass(value_type, type):
        if value.__module__ != "__main__":
            return []
        return [item for name, item in vars(value).items() if not name.startswith(("__", "bl_rna"))]
    if value_type in (types.ModuleType, types.FrameType, GuardedOperator):
        return []
    return gc.get_referents(value)


def contains_transient_value(root: Any, allow_datablocks: bool = False) -> bool:
    """Return True if a transient value is reachable from `root`. With `allow_datablocks`, IDs do not count."""
    visited_ids = set()
    pending = [root]
    for value in pending:
        if type(value) in (int, float, str, bool) or id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if allow_datablocks and is_datablock(value):
            continue
        if type(value) not in (tuple, list, dict) and is_transient(value):
            return True
        pending += list_referents(value)
    return False


class ScriptNamespace:
    """The global variables of one client's scripts."""

    def __init__(self) -> None:
        self.variables: Json = {}
        self.definitions: dict[str, tuple[Any, ast.stmt]] = {}  # each top-level function or class, and its source
        self.function_symbols: set[str] = set()  # the symbols in the functions of earlier scripts
        self.callback_globals: set[str] = set()  # read by functions that Blender may call, such as handlers
        # The value and the full data path of each callback global that refers to Blender's data.
        self.data_paths: dict[str, tuple[Any, str]] = {}
        self.backup: Json = {}  # the variables before the running script
        self.pickles: dict[str, bytes | None] = {}  # of the mutable values that it could change in place
        change_tracker.add_undo_listener(self.refresh_references)

    def prepare(self, script: Script, args: Json) -> ScriptAnalysis:
        """Make the namespace ready for `script`, and analyze the script together with what it inherits."""
        variables = self.variables
        shadowed_builtins = {name for name in variables.keys() & vars(builtins).keys() if not name.startswith("__")}
        if not script.is_dynamic:
            shadowed_builtins &= script.symbols
        for name in (*PER_SCRIPT_VARIABLES, *shadowed_builtins):
            variables.pop(name, None)
        variables.update(__name__="__main__", __file__=script.filename, __doc__=None, args=args)
        names = self.find_inherited_names(script)
        self.refresh_references(names)
        for name in names - self.callback_globals:
            if contains_transient_value(variables[name]):
                del variables[name]
        predefined = {"bpy": bpy, "bmesh": bmesh, "math": math, "mathutils": mathutils}
        predefined |= {name: getattr(mathutils, name) for name in ("Vector", "Matrix", "Euler", "Quaternion")}
        variables.update({name: value for name, value in predefined.items() if name not in variables})
        inherited = {name: variables[name] for name in (*names, *predefined) if name in variables}
        self.backup = dict(variables)
        container_types = (tuple, list, dict, set, bytearray, np.ndarray, *get_math_types())
        for name, value in inherited.items():
            if type(value) in container_types:
                self.pickles[name] = None if name in self.data_paths else pickle_value(value)
                inherited[name] = value if self.pickles[name] else object()  # a placeholder that is not plain data
        return self.analyze_script(script, inherited)

    def find_inherited_names(self, script: Script) -> set[str]:
        """Return the existing variables whose values `script` could read, directly or through an earlier function."""
        existing = {name for name in self.variables if not name.startswith("__")}
        if script.is_dynamic:
            return existing
        names = (existing & script.symbols) - script.overwritten_variables
        values = [self.variables[name] for name in names]
        if not all(type(value) in (int, float, str, bool, types.ModuleType) for value in values):
            names |= existing & self.function_symbols
        return names

    def refresh_references(self, names: Container[str] | None = None) -> None:
        """Resolve again the `data_paths` variables in `names` (None for all), and remove those that would dangle."""
        for name, (value, path) in list(self.data_paths.items()):
            if self.variables.get(name) is not value or (names is not None and name not in names):
                continue
            try:
                if not is_datablock(value) or repr(value).endswith(" invalid>"):
                    value = resolve_path_expression(ast.parse(path, mode="eval").body, {"bpy": bpy})
                    self.variables[name] = value
                    self.data_paths[name] = value, path
            except (LookupError, SyntaxError):
                if is_transient(value) or contains_transient_value(value, allow_datablocks=True):
                    del self.variables[name]

    def analyze_script(self, script: Script, inherited: Json) -> ScriptAnalysis:
        """Analyze `script` with the earlier definitions that it uses, which are removed from `inherited`."""
        symbols = set(script.symbols)
        definitions = []
        pending = list(script.variable_names - script.overwritten_variables)
        inherited_values = {}
        for name in pending:
            if name not in inherited:
                continue
            value = inherited.pop(name)
            defined_value, definition = self.definitions.get(name, (None, None))
            if definition and defined_value is value:
                definitions.append(definition)
                pending += [node.id for node in ast.walk(definition) if isinstance(node, ast.Name)]
                symbols |= self.function_symbols
            else:
                inherited_values[name] = value
        return ScriptAnalysis(script, definitions, inherited_values, symbols)

    def execute(self, script: Script) -> Any:
        """Run `script`, and return its `result` variable, or else the value of its last expression."""
        value = None
        try:
            exec(script.body, self.variables)
            if script.last_expression:
                value = eval(script.last_expression, self.variables)
        except SystemExit as system_exit:
            if system_exit.code not in (0, None):
                raise
        return self.variables.get("result", value)

    def store_last_output(self, result: Any, output: Json) -> None:
        self.variables[LAST_OUTPUT] = {"result": result, **output}

    def commit(self, script: Script) -> None:
        """Keep what `script` has defined, except open files, references to Blender's data and builtins' names."""
        self.record_functions(script)
        assigned = {node.id for node in script.nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for statement in script.tree.body:
            if isinstance(statement, (ast.FunctionDef, ast.ClassDef)) and statement.name not in assigned:
                self.definitions[statement.name] = self.variables.get(statement.name), statement
        function_symbols = collect_code_symbols(script.function_code_objects)
        for name, value in list(self.variables.items()):
            if name in self.callback_globals:
                continue
            is_new = name not in self.backup and not name.startswith("__")
            # If a function references the name, it stays until `prepare` sees a script that does.
            shadows_builtin = is_new and name in vars(builtins) and name not in function_symbols
            if shadows_builtin or is_transient(value) or issubclass(type(value), io.IOBase):
                del self.variables[name]
        self.record_data_paths()
        self.discard_backup()

    def roll_back(self, script: Script) -> None:
        """Restore the variables. A function of `script` may outlive it, so its imports and callbacks' globals stay."""
        callback_globals = self.record_functions(script)
        retained = {
            name: value
            for name, value in self.variables.items()
            if name in callback_globals or type(value) is types.ModuleType
        }
        self.variables.clear()
        self.variables.update(retained | self.backup)
        for name, pickled in self.pickles.items():
            if pickled and pickle_value(self.variables[name]) != pickled:
                self.variables[name] = pickle.loads(pickled)
        self.record_data_paths()
        self.discard_backup()

    def record_functions(self, script: Script) -> set[str]:
        """Record the symbols in the functions of `script`. Return their globals if Blender may call them later."""
        self.function_symbols |= collect_code_symbols(script.function_code_objects)
        if not any(CALLBACK_NAME_PATTERN.search(name) for code in script.code_objects for name in code.co_names):
            return set()
        codes = [*script.function_code_objects]
        for name in script.variable_names:  # it may register a function from an earlier script
            if type(self.backup.get(name)) is types.FunctionType:
                codes += iterate_code_objects(self.backup[name].__code__)
        names = collect_global_names(codes)
        self.callback_globals |= names
        return names

    def record_data_paths(self) -> None:
        """Record the data path of each callback global that refers to Blender's data. A struct's `repr` is its path."""
        for name in self.callback_globals & self.variables.keys():
            value = self.variables[name]
            if name not in self.data_paths or self.data_paths[name][0] is not value:
                self.data_paths.pop(name, None)
                if contains_transient_value(value):
                    struct = value.owner if type(value) in get_math_types() else value
                    self.data_paths[name] = value, repr(struct) if is_transient(value) else ""

    def discard_backup(self) -> None:
        self.backup = {}
        self.pickles = {}


class ScriptModuleFinder:
    """Lets a script import the modules in its directory. They are read again at each call, and no cache is written."""

    def __init__(self, directory: str, sources: dict[str, str]) -> None:
        """The source of each imported module is added to `sources`, by path."""
        self.directory = directory
        self.sources = sources
        self.imported_modules: list[str] = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        if path and name.partition(".")[0] not in self.imported_modules:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path or [self.directory])
        if not spec or (not spec.origin and not path and importlib.machinery.PathFinder.find_spec(name)):
            return None  # a directory without __init__.py must not shadow an installed module
        if (spec.origin or "").endswith(".py"):
            loader: Any = self
            spec.loader = loader
        self.imported_modules.append(name)
        return spec

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        path = str(module.__file__)
        self.sources[path] = read_script(path)
        exec(compile(self.sources[path], path, "exec", dont_inherit=True), vars(module))

    @contextlib.contextmanager
    def install(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            for name in self.imported_modules:
                sys.modules.pop(name, None)


def read_script(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_MESSAGE_BYTES + 1)
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"its size is over the limit of {MAX_MESSAGE_BYTES} bytes")
        return importlib.util.decode_source(data)
    except (OSError, SyntaxError, ValueError) as error:
        raise ToolError(f"Could not read {path} as a UTF-8 Python script: {error}. Nothing ran.") from None


# ---------------------------------------- Interrupts ----------------------------------------
# A script is interrupted by a signal handler, which Python runs on Blender's main thread. If the script or Blender
# suppresses the exception, a trace function raises it again at the script's next line.

INTERRUPT_POLL_SECONDS = 0.05
# Operators run without the GIL. Before Python 3.12 (Blender 5.1), if another thread holds the GIL, they assume that
# their own thread does, and crash. So no other thread may run Python there, however briefly.
THREADS_CRASH_OPERATORS = sys.version_info < (3, 12)

SignalHandler = Callable[[int, Any], None]


class ScriptInterrupt(BaseException):
    """Raised in a script that was cancelled or has timed out."""

    def __init__(self, on_suppressed: Callable[[], None]) -> None:
        self.on_suppressed = on_suppressed

    def __del__(self) -> None:
        self.on_suppressed()  # the exception stays alive for as long as it propagates


class ScriptInterrupter:
    """Runs one function, and interrupts it once `should_stop` returns True."""

    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self.should_stop = should_stop
        self.is_armed = False
        self.has_fired = False
        self.previous_excepthook = sys.excepthook

    def run(self, function: Callable[[], ItemT]) -> ItemT:
        with contextlib.ExitStack() as exit_stack:
            exit_stack.callback(sys.settrace, sys.gettrace())
            patch_attributes(exit_stack, sys, excepthook=self.on_uncaught_exception)
            if THREADS_CRASH_OPERATORS and os.name != "nt":  # Windows has no timer signal
                start_signal_timer(exit_stack, self.on_signal)
            else:
                start_signal_thread(exit_stack, self.on_signal, self.should_stop)
            try:
                self.is_armed = True
                value = function()
            finally:
                self.is_armed = False
        if self.has_fired:
            raise ScriptInterrupt(self.raise_at_next_line)
        return value

    def on_signal(self, _signal_number: int, frame: types.FrameType | None) -> None:
        if not self.is_armed or not self.should_stop():
            return
        may_raise = is_interruptible(frame)
        if self.has_fired or not may_raise:
            self.raise_at_next_line()
        self.has_fired = True
        if may_raise:
            raise ScriptInterrupt(self.raise_at_next_line)

    def on_uncaught_exception(
        self, error_type: type[BaseException], error: BaseException, error_traceback: Any
    ) -> None:
        """Handle an exception from a handler, which Blender passes to sys.excepthook instead of propagating it."""
        if error_type is ScriptInterrupt:
            self.raise_at_next_line()
        else:
            self.previous_excepthook(error_type, error, error_traceback)

    def raise_at_next_line(self) -> None:
        if self.is_armed:
            for frame in iterate_script_frames():
                frame.f_trace = self.on_trace_event
            sys.settrace(lambda *_: None)  # enables the frames' own trace functions, and traces no new frame

    def on_trace_event(self, frame: types.FrameType, event: str, _argument: object) -> Any:
        is_script_line = event == "line" and change_tracker.actor is ChangeSource.MUTATING_CALL
        if is_script_line and self.is_armed and is_interruptible(frame):
            raise ScriptInterrupt(self.raise_at_next_line)
        return self.on_trace_event


def is_interruptible(innermost_frame: types.FrameType | None) -> bool:
    """Return False within an @uninterruptible function, unless that has called back into a script."""
    for frame, _ in traceback.walk_stack(innermost_frame):
        if frame.f_code in UNINTERRUPTIBLE_CODES:
            return False
        if frame.f_globals.get("__name__") == "__main__":
            return True
    return True


def install_signal_handler(exit_stack: contextlib.ExitStack, signal_number: int, handler: SignalHandler) -> None:
    previous_handler = signal.signal(signal_number, handler)
    # SIG_DFL is not restored, because a pending signal could then terminate Blender.
    exit_stack.callback(signal.signal, signal_number, previous_handler or signal.SIG_IGN)


def start_signal_timer(exit_stack: contextlib.ExitStack, handler: SignalHandler) -> None:
    """Call `handler` every INTERRUPT_POLL_SECONDS until `exit_stack` closes."""
    install_signal_handler(exit_stack, signal.SIGALRM, handler)
    signal.siginterrupt(signal.SIGALRM, False)  # restart Blender's interrupted system calls
    signal.setitimer(signal.ITIMER_REAL, INTERRUPT_POLL_SECONDS, INTERRUPT_POLL_SECONDS)
    exit_stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)


def start_signal_thread(
    exit_stack: contextlib.ExitStack, handler: SignalHandler, should_signal: Callable[[], bool]
) -> None:
    """Call `handler` while `should_signal` returns True. The signal is simulated in Python, so C code is unaffected."""
    signal_number = signal.SIGTERM if os.name == "nt" else signal.SIGURG  # otherwise unused on that platform
    finished = threading.Event()

    def poll_and_signal() -> None:
        while not finished.wait(INTERRUPT_POLL_SECONDS):
            if should_signal():
                _thread.interrupt_main(signal_number)

    install_signal_handler(exit_stack, signal_number, handler)
    thread = threading.Thread(target=poll_and_signal, daemon=True)
    thread.start()
    exit_stack.callback(thread.join)
    exit_stack.callback(finished.set)


# ---------------------------------------- Running a script ----------------------------------------
# A script is compiled and analyzed, gets a restore point unless it is known to be read-only, and runs under its hooks
# and guard. Then its transaction is committed or rolled back.


def exit_script(status: object = None) -> NoReturn:
    """Raise SystemExit. This stands in for sys.exit, which the add-on replaces with a function that fails."""
    raise SystemExit(status)


class ScriptRun:
    """One execution of a script."""

    def __init__(self, call: CallContext, script: Script, args: Json) -> None:
        if "ops" in script.symbols and not get_operator_lookup():
            raise ToolError(f"Nothing ran. {describe_missing_hooks(over_socket=False)[0]} Update this server.")
        self.call = call
        self.script = script
        self.sources = {script.filename: script.source}
        self.output_buffers = OutputBuffer("stdout"), OutputBuffer("stderr")
        self.namespace: ScriptNamespace = call.client.namespace or ScriptNamespace()
        call.client.set_namespace(self.namespace)
        self.analysis = self.namespace.prepare(script, args)
        self.transaction = Transaction(call, script.label)
        self.hooks = AttributeHooks(self.transaction, self.analysis)
        self.guard = OperatorGuard(self.hooks, self.output_buffers)
        self.interrupter = ScriptInterrupter(self.should_stop)
        self.deadline = math.inf

    def should_stop(self) -> bool:
        is_script_running = change_tracker.actor is ChangeSource.MUTATING_CALL  # False during our copies and undo steps
        return is_script_running and (time.monotonic() > self.deadline or self.call.is_cancelled())

    def begin_transaction(self) -> None:
        effect = self.analysis.effect
        if effect is not Effect.NONE:
            self.transaction.begin(may_change_undetectably=effect is Effect.UNKNOWN or has_foreign_frame_handlers())

    def execute(self, timeout: float) -> tuple[Any, Any]:
        """Run the script with its hooks installed. Return its result, both as a Python value and as JSON data."""
        self.deadline = time.monotonic() + timeout
        with capture_output(self.output_buffers), contextlib.ExitStack() as exit_stack:
            patch_attributes(exit_stack, sys, exit=exit_script)
            # Hints parse Blender's English error messages. The change is conditional because it redraws every window.
            if not bpy.app.translations.locale.startswith("en"):
                patch_preferences(exit_stack, get_preferences().view, use_translate_reports=False)
            if os.path.isabs(self.script.filename):
                finder = ScriptModuleFinder(os.path.dirname(self.script.filename), self.sources)
                exit_stack.enter_context(finder.install())
            self.guard.install(exit_stack)
            self.hooks.install(exit_stack)
            return self.interrupter.run(self.evaluate_script)

    def evaluate_script(self) -> tuple[Any, Any]:
        """`iterate_script_frames` stops at this method, which it identifies by name."""
        value = self.namespace.execute(self.script)
        return value, JsonConverter(self.call.truncator).convert(value)

    def describe_error(self, error: BaseException) -> list[str]:
        """Return the script's frames, the error, and hints. Call this before the rollback invalidates references."""
        for filename, source in self.sources.items():
            source_lines = io.StringIO(source, newline=None).readlines()  # splitlines breaks where the parser does not
            linecache.cache[filename] = (0, None, source_lines, filename)
        hidden_files = (SCRIPT, bpy.ops.__file__, contextlib.__file__)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename not in hidden_files]
        traceback_text = "Traceback (most recent call last):\n" + "".join(traceback.format_list(frames))
        lines = [truncate_middle(traceback_text.rstrip(), 4000)]
        if self.interrupter.has_fired:
            return lines
        lines.append(str(error) if isinstance(error, ToolError) else format_error(error, 3000))
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause:
            lines.append(f"Caused by {format_error(cause, 500)}")
        return lines + [truncate_middle(f"Hint: {hint}", 1200) for hint in get_error_hints(error, self.sources)]

    def finish_with_error(self, lines: list[str], keep_partial: bool) -> ToolError:
        """Roll back, or commit if `keep_partial`. Return an error with `lines`, the scene's status and the output."""
        transaction = self.transaction
        transaction.begin_from_baseline_if_changed()
        if keep_partial and transaction.before:
            self.namespace.commit(self.script)
            status_line = f"Kept, as asked: {to_compact_json(transaction.commit(transaction.detect_changes()))}"
            outcome = Outcome.UNREPEATABLE if self.interrupter.has_fired else Outcome.PARTIAL
        else:
            self.namespace.roll_back(self.script)
            status_line, outcome = transaction.roll_back()
        lines.append(status_line)
        if self.guard.recovery_path:
            lines.append(f"The unsaved work from before is in {self.guard.recovery_path}")
        for output_buffer in self.output_buffers:
            if output_buffer.data:
                lines.append(f"{output_buffer.name}:\n{truncate_middle(output_buffer.get_text(), 4000)}")
        return ToolError("\n".join(lines), outcome)

    def finish_with_result(self, value: Any, json_value: Any) -> ToolResult:
        """Commit, and return the tool's result. `value` and `json_value` are the results of `execute`."""
        transaction = self.transaction
        transaction.begin_from_baseline_if_changed()
        output = omit_empty(**{output_buffer.name: output_buffer.get_text() for output_buffer in self.output_buffers})
        warnings = deduplicate(self.guard.warnings)[:5]
        if self.hooks.updater.has_stale_reads:
            warnings.append(
                "A size or transform may be stale: it was read after a change, while the script held evaluated data or "
                "mesh elements. Call view_layer.update() first."
            )
        changes = {}
        if transaction.before:
            change_set = transaction.detect_changes()
            linked_names = transaction.find_linked_edits(change_set)
            if linked_names:
                cause = f"{summarize_names(linked_names)} is linked from a library, so this edit cannot be saved."
                remedy = "datablock.override_create(remap_local_usages=True), or datablock.make_local()"
                raise self.finish_with_error([f"{cause} Create an override first: {remedy}."], keep_partial=False)
            warnings += collect_lint_warnings(self.guard, change_set)
            changes = transaction.commit(change_set)
        self.namespace.commit(self.script)
        may_be_truncated = len(to_compact_json([json_value, output])) > MAX_RESPONSE_CHARS // 2
        if may_be_truncated and LAST_OUTPUT not in self.script.symbols:
            is_storable = not contains_transient_value(value) and not isinstance(value, Iterator)
            self.namespace.store_last_output(value if is_storable else json_value, output)
        for output_buffer in self.output_buffers:
            size = len(output_buffer.data)
            self.call.truncator.record_truncation(output_buffer.name, size, size + output_buffer.dropped_bytes)
        opened = describe_open_file() if transaction.opened_file else ""
        fields = output | omit_empty(changes=changes, opened=opened, recovery=self.guard.recovery_path)
        return ToolResult(fields if json_value is None else {"result": json_value} | fields, warnings=warnings)


def attach_preview_image(call: CallContext, result: ToolResult) -> ToolResult:
    """Return `result` with an image of the changed objects, or of the whole scene if no visible geometry changed."""
    changes = result.fields.get("changes", {})
    geometry_names = {
        obj.name
        for obj in get_visible_objects()
        if obj.type not in ("CAMERA", "LIGHT", "EMPTY") and not is_helper_object(obj)
    }
    changed_names = geometry_names.intersection([*changes.get("added", ()), *changes.get("changed", ())])
    objects = sorted(changed_names) if changed_names != geometry_names else []
    try:
        with change_tracker.attribute_changes_to(ChangeSource.READ_ONLY_CALL), override_window_context():
            preview = blender_look(call, objects=objects, size=512)
    except ToolError as error:
        return result._replace(warnings=[*result.warnings, str(error)])
    return ToolResult(result.fields, preview.image, [*result.warnings, *preview.warnings])


@tool(
    1,
    "Run Python in Blender",
    is_mutating=True,
    is_open_world=True,
    truncation_hint=f"In the next script, return a slice of {LAST_OUTPUT}['result'] or {LAST_OUTPUT}['stdout'].",
)
def blender_exec(
    call: CallContext,
    *,
    code: Annotated[str, "Python source. Its first line names the undo step"] = "",
    path: Annotated[str, "A .py file to run instead"] = "",
    args: Annotated[Optional[Json], "Passed to the script as `args`"] = None,
    timeout: Annotated[float, "Seconds"] = 600,
    keep_partial: Annotated[bool, "Do not roll back on failure"] = False,
    expect_file: Annotated[str, "Run only if this .blend is open"] = "",
    look: Annotated[bool, "Also return an image of what changed"] = False,
) -> ToolResult:
    """WARNING: dimensions ignores rotation and mesh.vertices ignores modifiers; measure with blender_bounds.
    WARNING: never call read_homefile on work; remove objects instead.
    Runs Python with bpy, bmesh, math, Vector, Matrix, Euler and Quaternion imported and a 3D view in context.
    Functions, imports and plain values persist across calls; references to Blender data do not. matrix_world is always
    up to date. Returns the `result` variable or the last expression, printed text, `changes`, and `warnings` of
    mistakes. Each change is one undo step. A script that fails is rolled back (files it wrote are not), so fix it and
    resend it all. The API may be newer than you know: errors include hints; see blender_api."""
    if bool(code) == bool(path):
        raise ToolError(f"Nothing ran: pass either `code` or `path`, got {'both' if code else 'neither'}.")
    if timeout <= 0:
        raise ToolError(f"Nothing ran: `timeout` must be greater than 0 seconds, got {timeout:g}.")
    if expect_file and not is_same_file(resolve_path(expect_file), bpy.data.filepath):
        open_file = describe_filepath(bpy.data.filepath)
        raise ToolError(f"Nothing ran: `expect_file` is {expect_file}, but {open_file} is open.")
    if path:
        path = resolve_path(path)
        code = read_script(path)
        call.record_script_source(code)
    run = ScriptRun(call, Script(code.removeprefix("\ufeff"), path or "<script>"), args or {})
    run.begin_transaction()
    try:
        value, json_value = run.execute(timeout)
    except BaseException as error:  # an uncaught SystemExit would terminate Blender
        lines = run.describe_error(error)
        if run.interrupter.has_fired:
            timeout_message = f"The script exceeded its timeout of {timeout:g} s. Pass a longer `timeout` if needed."
            lines.insert(0, "The script was cancelled." if call.is_cancelled() else timeout_message)
        raise run.finish_with_error(lines, keep_partial) from None
    result = run.finish_with_result(value, json_value)
    return attach_preview_image(call, result) if look else result


# ======================================== Final rendering ========================================
# The Blender side of `blender_render`. A worker renders a copy of the scene, so the user's Blender stays responsive and
# keeps its settings. Each file is rendered in the worker's directory, and moved to its output path once it is complete.

RENDER_FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".exr": "OPEN_EXR",
    ".tif": "TIFF",
    ".webp": "WEBP",
    ".mp4": "FFMPEG",
    ".jpeg": "JPEG",
    ".tiff": "TIFF",
}
MAX_RENDER_FRAMES = 10_000

# ---------------------------------------- Render worker ----------------------------------------


class RenderOptions(NamedTuple):
    worker_scene: WorkerScene
    temporary_directory: str
    devices: list[str]  # the Cycles compute device type, followed by the IDs of the enabled devices
    output_path: str
    frames: list[int]
    camera_name: str
    resolution_percentage: int
    samples: int
    overwrite: bool
    replaceable_paths: list[str]  # files that this client wrote, which it may replace without `overwrite`


def apply_render_options(options: RenderOptions, scene: Rna) -> None:
    """Apply `options` to `scene`, and to the Cycles device preferences, which a .blend file does not store."""
    render = scene.render
    if options.devices and render.engine == "CYCLES":
        cycles_preferences = get_preferences().addons["cycles"].preferences
        cycles_preferences.compute_device_type = options.devices[0]
        cycles_preferences.refresh_devices()
        for device in cycles_preferences.devices:
            device.use = device.id in options.devices
    if options.camera_name:
        scene.camera = get_blend_data().objects[options.camera_name]
        scene.timeline_markers.clear()  # a marker that is bound to a camera would override it
    render.resolution_percentage = options.resolution_percentage or render.resolution_percentage
    render.use_file_extension = True
    if options.samples:
        scene.eevee.taa_render_samples = options.samples
        if render.engine == "CYCLES":
            for settings in (scene.cycles, *scene.view_layers):
                settings.samples = options.samples


def mute_file_output_nodes(scene: Rna) -> list[str]:
    """Mute the compositor's File Output nodes, which replace files unconditionally. Return a warning for each."""
    warnings = []
    for tree in filter(None, (*get_blend_data().node_groups, getattr(scene, "node_tree", None))):
        for node in tree.nodes:
            if node.type == "OUTPUT_FILE" and not node.mute:
                node.mute = True
                warnings.append(f"The node {node.name!r} wrote nothing: it replaces files, so it needs overwrite=true.")
    return warnings


def select_output_format(render: Rna, path: str, frame_count: int) -> tuple[str, str]:
    """Set the file format of `render` from the extension of `path`. Return the stem and extension of the output.

    Without a known extension the scene's format is used, except that a single frame is not written as a movie.
    """
    stem, extension = os.path.splitext(path)
    if extension.lower() not in RENDER_FORMATS:
        if render.is_movie_format and frame_count == 1:
            set_output_format(render, "PNG")
        scene_extension = os.path.splitext(render.frame_path(frame=1))[1]
        if extension.lower() != scene_extension:
            return path, scene_extension
    elif extension.lower() != render.file_extension:
        set_output_format(render, RENDER_FORMATS[extension.lower()])
        if render.is_movie_format:
            render.ffmpeg.format = "MPEG4"
            render.ffmpeg.codec = "H264"
    return stem, extension


def build_output_paths(stem: str, extension: str, frames: list[int], is_movie: bool) -> list[str]:
    """Return one path for a movie, or else one for each of `frames`, whose number replaces each run of "#"."""
    directory, name = os.path.split(stem)
    if is_movie:
        if frames != list(range(frames[0], frames[-1] + 1)):
            raise ToolError(f'For a movie, `frames` must be one range such as "1-48", got {quote_value(frames)}.')
        return [os.path.join(directory, (name or "movie") + extension)]
    if "#" not in name and not (name and len(frames) == 1):
        name = (name + "_####").lstrip("_")

    def format_frame_name(frame: int) -> str:
        return re.sub("#+", lambda placeholder: f"{frame:0{len(placeholder[0])}}", name)

    return [os.path.join(directory, format_frame_name(frame) + extension) for frame in frames]


def prepare_output_path(path: str, options: RenderOptions) -> None:
    """Create the directory of `path`. Raise ToolError if `path` exists and `options` do not allow replacing it."""
    may_replace = options.overwrite or os.path.realpath(path) in options.replaceable_paths
    if os.path.isdir(path) or (os.path.exists(path) and not may_replace):
        raise ToolError(f"{path} exists. Pass overwrite=true to replace it, or another `path`.", Outcome.EXISTS)
    create_directory(os.path.dirname(path))


def render_output_files(parent: ParentChannel, scene: Rna, options: RenderOptions, paths: Sequence[str]) -> None:
    """Render `paths`. Send `parent` the `frame` and `completed_fraction` as progress, and each finished `path`."""
    render = scene.render
    frames = options.frames
    draft_directory = os.path.join(options.temporary_directory, "out")

    def send_progress(statistics: str, *_: Any) -> None:
        sample_counts = re.findall(r"(?:Sample|Rendering) (\d+) ?/ ?(\d+)", statistics)
        completed_samples, total_samples = map(int, sample_counts[-1]) if sample_counts else (0, 1)
        completed_frames = frames.index(scene.frame_current) if scene.frame_current in frames else 0
        completed_fraction = (completed_frames + completed_samples / max(total_samples, 1)) / len(frames)
        parent.send_update(frame=scene.frame_current, completed_fraction=completed_fraction)

    get_handler_lists()["render_stats"].append(send_progress)
    if render.is_movie_format:
        scene.frame_start = frames[0]
        scene.frame_end = frames[-1]
        scene.frame_step = 1
    render.use_file_extension = False
    render.use_overwrite = True
    needs_simulation = get_unbaked_point_caches() or has_simulation_zones()
    last_simulated_frame = scene.frame_start - 1 if needs_simulation else frames[-1]
    for frame, path in zip(frames, paths):
        for skipped_frame in range(last_simulated_frame + 1, frame):  # an unbaked simulation needs every frame
            scene.frame_set(skipped_frame)
        last_simulated_frame = max(last_simulated_frame, frame)
        scene.frame_set(frame)
        send_progress("")
        stem, extension = os.path.splitext(path)
        render.filepath = os.path.join(draft_directory, "draft" + extension)
        bpy.ops.render.render(scene=scene.name, write_still=True, animation=render.is_movie_format)
        for draft_name in sorted(os.listdir(draft_directory)):  # a stereo render writes one file per view
            output_path = stem + draft_name.removeprefix("draft")
            prepare_output_path(output_path, options)
            parent.send_update(path=move_rendered_file(os.path.join(draft_directory, draft_name), output_path))


def read_render_result(scene: Rna, directory: str) -> Array:
    """Return the pixels of the last render, by way of an 8-bit PNG file in `directory`."""
    set_output_format(scene.render, "PNG")
    scene.render.image_settings.color_depth = "8"
    scene.render.use_multiview = False
    path = os.path.join(directory, "preview.png")
    render_result = next(image for image in get_blend_data().images if image.type == "RENDER_RESULT")
    render_result.save_render(path, scene=scene)
    return load_pixels(path)


@worker_entry_point
def run_render_worker(parent: ParentChannel, option_values: Sequence[Any]) -> ToolResult:
    """Render with the RenderOptions in `option_values`. Return the exposure and a preview of the last frame."""
    options = RenderOptions(*option_values)
    scene = open_worker_scene(options.worker_scene)
    apply_render_options(options, scene)
    warnings = [] if options.overwrite else mute_file_output_nodes(scene)
    stem, extension = select_output_format(scene.render, options.output_path, len(options.frames))
    paths = build_output_paths(stem, extension, options.frames, scene.render.is_movie_format)
    for path in paths:
        prepare_output_path(path, options)
    render_output_files(parent, scene, options, paths)
    if bpy.app.autoexec_fail:
        warnings.append("Python drivers did not run: Auto Run Python Scripts is off in the preferences.")
    pixels = read_render_result(scene, options.temporary_directory)
    exposure = measure_exposure(pixels)
    if not list_strips(scene):
        warnings += diagnose_lighting(scene, exposure)
    return ToolResult({"exposure": exposure}, encode_image(composite_over_background(pixels), 512), warnings)


# ---------------------------------------- Starting and polling a render ----------------------------------------


class RunningRender:
    """The worker of one render, and the progress that it has reported."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.start_time = time.monotonic()
        self.elapsed_seconds = 0.0  # at the last poll
        self.frame: int | None = None
        self.completed_fraction = 0.0
        self.finished_paths: list[str] = []
        self.is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True
        self.worker.kill()

    def poll_worker(self) -> bool:
        """Read the worker's new updates, and return whether it is still running."""
        is_running = self.worker.is_running()  # checked first, so that no update of an exited worker is missed
        for update in self.worker.read_updates():
            if "path" in update:
                self.finished_paths.append(update["path"])
            else:
                self.frame = update["frame"]
                self.completed_fraction = update["completed_fraction"]
        self.elapsed_seconds = time.monotonic() - self.start_time
        return is_running

    def get_progress(self) -> Json:
        fraction = self.completed_fraction
        seconds_left = round(self.elapsed_seconds * (1 - fraction) / fraction) if fraction else None
        return omit_empty(frame=self.frame, percent=round(100 * fraction), seconds_left=seconds_left)

    def finish(self) -> RpcResponse:
        """Return the final response of the exited worker, and delete its directory."""
        response = self.worker.get_response()
        if self.is_cancelled and not self.worker.final_response:
            response = RpcResponse.from_error("It was cancelled.")
        self.worker.close()
        return response


RUNNING_RENDERS: dict[str, RunningRender] = {}  # by render ID, which is the worker's directory


def check_render_camera(scene: Rna, camera_name: str) -> None:
    """Raise ToolError unless `scene` has the camera `camera_name`, or can render without one being named."""
    camera_names = [obj.name for obj in scene.objects if obj.type == "CAMERA"]
    if camera_name:
        if camera_name in camera_names:
            return
        problem = f"`camera` must name a camera in the scene, got {quote_value(camera_name)}"
    elif scene.camera or (scene.render.use_sequencer and list_strips(scene)):
        return
    else:
        problem = "the scene has no camera set"
    choices = summarize_names(camera_names, 20) or "none; add one"
    raise ToolError(f"Nothing was rendered: {problem}. Set scene.camera, or pass `camera` (cameras: {choices}).")


def resolve_render_path(scene: Rna, path: str) -> str:
    """Return the absolute output path for `path`, with a trailing separator if it is a directory.

    An empty `path` means the scene's output path, or a new temporary directory if that is unset or Blender's default.
    """
    if not path:
        is_default = scene.render.filepath.rstrip("/\\") in ("", "/tmp")
        path = create_temporary_directory(prefix="blender-render-") if is_default else scene.render.filepath
    output_path = resolve_path(path)
    is_directory = path.endswith(("/", os.sep)) or os.path.isdir(output_path)
    return output_path + os.sep if is_directory else output_path


def list_cycles_devices() -> list[str]:
    """Return the value for `RenderOptions.devices`, which is empty if Cycles is disabled."""
    if "cycles" not in get_preferences().addons:
        return []
    preferences = get_preferences().addons["cycles"].preferences
    return [preferences.compute_device_type, *(device.id for device in preferences.devices if device.use)]


@operation(is_mutating=False, truncation_hint="Pass fewer frames.")
def start_render(
    call: CallContext, *, path: str, frames: Sequence[str], camera: str, percent: int, samples: int, overwrite: bool
) -> ToolResult:
    """Start a worker for the arguments of `blender_render`. Return its ID for `poll_render` in the field `render`."""
    call.check_preconditions()
    call.mark_intermediate()
    scene = get_scene()
    frame_numbers = parse_frame_ranges(frames, MAX_RENDER_FRAMES) or [scene.frame_current]
    check_render_camera(scene, camera)
    if percent:
        check_range("percent", percent, 1, 1000)
    if samples:
        check_range("samples", samples, 1, 2**20)
    output_path = resolve_render_path(scene, path)
    with contextlib.ExitStack() as cleanup_on_failure:
        worker = cleanup_on_failure.enter_context(contextlib.closing(Worker()))
        options = RenderOptions(
            worker_scene=write_worker_scene(worker, include_unkeyed_edits=not frames),
            temporary_directory=worker.directory,
            devices=list_cycles_devices(),
            output_path=output_path,
            frames=frame_numbers,
            camera_name=camera,
            resolution_percentage=percent,
            samples=samples,
            overwrite=overwrite,
            replaceable_paths=list(filter(call.client.is_last_writer, call.client.written_file_stamps)),
        )
        worker.start(run_render_worker, options)
        cleanup_on_failure.pop_all()
    RUNNING_RENDERS[worker.directory] = RunningRender(worker)
    return ToolResult({"render": worker.directory})


@operation(truncation_hint="The other files follow the same numbering.")
def poll_render(call: CallContext, *, render: str, cancel: bool) -> ToolResult:
    """Return the `progress` of the render with the ID `render`, or its result once its worker has exited."""
    if render not in RUNNING_RENDERS:
        raise ToolError("The render was lost, because Blender has been restarted.")
    running_render = RUNNING_RENDERS[render]
    if cancel:
        running_render.cancel()
    is_running = running_render.poll_worker()
    if is_running:
        call.mark_intermediate()
        return ToolResult({"progress": running_render.get_progress()})
    del RUNNING_RENDERS[render]
    response = running_render.finish()
    paths = running_render.finished_paths
    for path in paths:
        call.client.record_written_file(path)
    if response.error:
        message = f"The render ended after {len(paths)} files. {response.error} The scene is unchanged."
        raise ToolError(message, response.outcome)
    fields = {
        "files": call.truncator.take_first(paths, 100, "files"),
        "seconds": round(running_render.elapsed_seconds, 1),
    }
    return response.result._replace(fields=fields | response.result.fields)


# ======================================== Import ========================================
# The Blender side of `blender_assets` and `blender_import`, which works on local files only. An import is one undo step
# and packs its images, so that the saved file does not depend on their paths.

IMPORT_OPERATORS = {
    ".glb": "import_scene.gltf",
    ".gltf": "import_scene.gltf",
    ".fbx": "import_scene.fbx",
    ".obj": "wm.obj_import",
    ".stl": "wm.stl_import",
    ".ply": "wm.ply_import",
    **dict.fromkeys((".usd", ".usda", ".usdc", ".usdz"), "wm.usd_import"),
}
HDRI_EXTENSIONS = (".hdr", ".exr")
TEXTURE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")
# The words that identify a texture map in a file name, by the role of the map.
TEXTURE_MAP_PATTERNS = {
    "color": "diff|diffuse|albedo|basecolor|base_color|color|col",
    "roughness": "rough|roughness",
    "metallic": "metal|metallic|metalness",
    "normal": "nor_gl|normalgl|normal|nor(?!_dx)",
    "normal_directx": "nor_dx|normaldx",
    "height": "disp|displacement|height",
}
# The asset type of a datablock, by the name of its collection in bpy.data.
ASSET_TYPES = {
    "worlds": "hdri",
    "materials": "texture",
    "objects": "model",
    "collections": "model",
    "node_groups": "nodes",
}


class Asset(NamedTuple):
    """A local file, set of texture maps, or datablock in a .blend file that can be imported."""

    name: str
    asset_type: str  # hdri, texture, model or nodes
    path: str
    datablock_path: str = ""  # in a .blend file, such as collections/Chair. Alternatives are separated by "|"
    texture_maps: Mapping[str, str] = {}  # the paths of a texture's maps, by the roles in TEXTURE_MAP_PATTERNS
    tile_size: Sequence[float] = ()  # the size of a texture in meters
    keywords: str = ""  # additional search text


# ---------------------------------------- Local asset index ----------------------------------------


def list_asset_directories(extra_directories: Sequence[str]) -> list[str]:
    """Return those that exist of `extra_directories`, the user's asset libraries, and Blender's bundled node assets."""
    libraries = get_preferences().filepaths.asset_libraries
    user_directories = [bpy.path.abspath(library.path) for library in libraries if getattr(library, "enabled", True)]
    untyped_utils: Rna = bpy.utils
    bundled_directory = os.path.join(untyped_utils.system_resource("DATAFILES", path="assets"), "nodes")
    return list(filter(os.path.isdir, deduplicate([*extra_directories, *user_directories, bundled_directory])))


@functools.lru_cache(maxsize=4096)
def list_blend_assets(path: str, _file_stamp: object) -> list[Asset]:
    """Return the datablocks in `path` that are marked as assets. `_file_stamp` is only part of the cache key."""
    data: Rna
    assets = []
    with contextlib.suppress(OSError), bpy.data.temp_data() as data:  # a file that Blender cannot read has no assets
        with data.libraries.load(path, link=True, assets_only=True) as (data_from, data_to):
            for collection_name in ASSET_TYPES:
                setattr(data_to, collection_name, list(getattr(data_from, collection_name)))
        for collection_name, asset_type in ASSET_TYPES.items():
            for datablock in filter(None, getattr(data_to, collection_name)):
                keywords = ""
                if metadata := datablock.asset_data:
                    keywords = " ".join([metadata.description, metadata.catalog_simple_name, *metadata.tags.keys()])
                datablock_path = f"{collection_name}/{datablock.name}"
                assets.append(Asset(datablock.name, asset_type, path, datablock_path, keywords=keywords))
    return assets


def find_texture_sets(paths: Iterable[str]) -> list[Asset]:
    """Group `paths` such as oak_diff_1k.jpg and oak_rough_1k.jpg into textures. A texture needs a color map."""
    maps_by_name: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        for role, role_pattern in TEXTURE_MAP_PATTERNS.items():
            pattern = rf"(.+)[_ -](?:{role_pattern})(?:[_ -]\w*)?\.(?:jpe?g|png|exr|tiff?|webp)"
            if match := re.fullmatch(pattern, os.path.basename(path), re.IGNORECASE):
                maps_by_name[match[1]].setdefault(role, path)
                break
    return [
        Asset(name, "texture", maps["color"], texture_maps=maps)
        for name, maps in maps_by_name.items()
        if "color" in maps
    ]


def list_directory_assets(directory: str, file_names: Sequence[str]) -> list[Asset]:
    paths = [os.path.join(directory, name) for name in sorted(file_names)]
    assets = find_texture_sets(paths)
    texture_map_paths = {path for texture in assets for path in texture.texture_maps.values()}
    for path in paths:
        name, extension = os.path.splitext(os.path.basename(path))
        if extension.lower() == ".blend":
            assets += list_blend_assets(path, get_file_stamp(path))
        elif extension.lower() in IMPORT_OPERATORS:
            assets.append(Asset(name, "model", path))
        elif extension.lower() in HDRI_EXTENSIONS and path not in texture_map_paths:
            assets.append(Asset(name, "hdri", path))
    return assets


def index_local_assets(extra_directories: Sequence[str], check_cancelled: CancelCheck) -> dict[str, Asset]:
    """Return all local assets by ID. The ID of a repeated name has a checksum suffix.

    Blender's bundled HDRIs are indexed first, so that their IDs never change.
    """
    assets = [
        Asset(os.path.splitext(light.name)[0], "hdri", light.path, keywords="sky world light")
        for light in get_preferences().studio_lights
        if light.type == "WORLD"
    ]
    for root_directory in list_asset_directories(extra_directories):
        for directory, subdirectories, file_names in os.walk(root_directory):
            check_cancelled()
            subdirectories.sort()
            assets += list_directory_assets(directory, file_names)
    assets_by_id: dict[str, Asset] = {}
    for asset in assets:
        asset_id = f"local:{asset.name}"
        if asset_id in assets_by_id:
            asset_id += f"@{zlib.crc32(os.fsencode(asset.path + asset.datablock_path)):08x}"
        assets_by_id[asset_id] = asset
    return assets_by_id


def load_thumbnail(path: str, datablock_path: str, size: int) -> Array:
    """Return the image file `path`, or the preview of `datablock_path` in it, within `size` by `size` pixels."""
    data: Rna
    # A file that has no readable image or preview gets a blank thumbnail.
    with contextlib.suppress(OSError, RuntimeError, ValueError), bpy.data.temp_data() as data:
        if datablock_path:
            collection_name, _, name = datablock_path.partition("/")
            with data.libraries.load(path, link=True) as (_, data_to):
                setattr(data_to, collection_name, [name])
            preview = getattr(data_to, collection_name)[0].preview
            if preview and preview.image_size[0]:
                pixels = np.array(preview.image_pixels_float[:]).reshape(preview.image_size[1], -1, 4)
                return build_image_panel(pixels, "", (size, size)).image
        else:
            image = data.images.load(path)
            if image.size[0]:
                image.scale(*scale_to_fit(image.size[0], image.size[1], (size, size)))
                return composite_over_background(read_display_pixels(image))
    return create_blank_image((size, size))


@operation()
def create_thumbnail_sheet(call: CallContext, *, tiles: Sequence[Sequence[str]]) -> ToolResult:
    """Return a contact sheet of `tiles`, each of which is a caption, a file path, and a datablock path or ""."""
    column_count = math.ceil(math.sqrt(len(tiles)))
    tile_size = min(256, 1024 // column_count)
    panels = []
    for caption, path, datablock_path in tiles:
        call.raise_if_cancelled()
        image = create_blank_image((tile_size, tile_size))
        if path:
            thumbnail = load_thumbnail(path, datablock_path, tile_size)
            image[: thumbnail.shape[0], : thumbnail.shape[1]] = thumbnail
        panels.append(SheetPanel(image, caption))
    return ToolResult({}, compose_contact_sheet(panels, column_count, 1024, show_titles=True))


def score_asset_match(asset: Asset, words: Sequence[str]) -> int:
    """Count the `words` in the search text of `asset`. A word in its name counts twice."""
    directory_name = os.path.basename(os.path.dirname(asset.path))
    search_text = f"{asset.name} {asset.asset_type} {asset.keywords} {directory_name}".lower()
    return sum((word in search_text) + (word in asset.name.lower()) for word in words)


@operation(truncation_hint="Narrow `query`, or raise `limit`.")
def search_local_assets(
    call: CallContext, *, query: str, asset_type: str | None, limit: int, extra_directories: Sequence[str]
) -> ToolResult:
    words = [word.removesuffix("s") for word in query.lower().split()]
    assets = index_local_assets(extra_directories, call.raise_if_cancelled)
    scores = {}
    for asset_id, asset in assets.items():
        score = score_asset_match(asset, words)
        if asset_type in (None, asset.asset_type) and (score or not words):
            scores[asset_id] = score
    ranked_ids = sorted(scores, key=lambda asset_id: -scores[asset_id])
    entries = []
    tiles = []
    for asset_id in call.truncator.take_first(ranked_ids, limit, "assets"):
        asset = assets[asset_id]
        entries.append({"id": asset_id, "name": asset.name, "kind": asset.asset_type})
        tiles.append([asset_id.removeprefix("local:"), asset.path, asset.datablock_path])
    if not entries:
        return ToolResult({"assets": []}, warnings=["No local asset matches. Omit `query` to list them all."])
    return ToolResult({"assets": entries}, create_thumbnail_sheet(call, tiles=tiles).image)


def resolve_asset(source: str, extra_directories: Sequence[str], check_cancelled: CancelCheck) -> Asset:
    """Return the asset for `source`: a local asset ID, a file, or a directory of texture maps."""
    if source.startswith("local:"):
        assets = index_local_assets(extra_directories, check_cancelled)
        if source not in assets:
            nearest_ids = ", ".join(find_close_matches(source, assets))
            raise ToolError(
                f"Nothing was imported: there is no asset {quote_value(source)}. Nearest IDs: {nearest_ids}."
            )
        return assets[source]
    path = resolve_path(source)
    name, extension = os.path.splitext(os.path.basename(path))
    if not os.path.exists(path):
        raise ToolError(f"Nothing was imported: there is no file {path}.")
    if extension.lower() in (*IMPORT_OPERATORS, ".blend"):
        return Asset(name, "model", path)
    directory = path if os.path.isdir(path) else os.path.dirname(path)
    for texture in find_texture_sets(glob.glob(os.path.join(glob.escape(directory), "*"))):
        if directory == path or path in texture.texture_maps.values():
            return texture
    if extension.lower() in HDRI_EXTENSIONS:
        return Asset(name, "hdri", path)
    if extension.lower() in TEXTURE_EXTENSIONS:
        return Asset(name, "texture", path, texture_maps={"color": path})
    raise ToolError(
        f"Nothing was imported: `source` must be a model ({', '.join(IMPORT_OPERATORS)}, .blend), an HDRI or a "
        f"texture, got {path}."
    )


# ---------------------------------------- Models ----------------------------------------


def append_asset_datablock(asset: Asset) -> Rna:
    """Append the first alternative in `asset.datablock_path` that the file contains, and clear its asset mark."""
    with get_blend_data().libraries.load(asset.path) as (data_from, data_to):
        for datablock_path in asset.datablock_path.split("|"):
            collection_name, _, name = datablock_path.partition("/")
            is_present = name in getattr(data_from, collection_name)
            if is_present:
                setattr(data_to, collection_name, [name])
                break
    if not is_present:
        raise RuntimeError(f"it contains no {asset.datablock_path}")
    datablock = getattr(data_to, collection_name)[0]
    datablock.asset_clear()
    return datablock


def append_blend_file(path: str, collection: Rna) -> None:
    """Append the contents of the first scene in `path` to `collection`, or all objects if the file has no scene.

    The scene's collections determine which objects are hidden or only instanced.
    """
    with get_blend_data().libraries.load(path) as (data_from, data_to):
        data_to.scenes = data_from.scenes[:1]
        data_to.objects = [] if data_from.scenes else data_from.objects
    objects = list(filter(None, data_to.objects))
    for scene in data_to.scenes:
        objects += scene.collection.objects
        for child in scene.collection.children:
            collection.children.link(child)
    for obj in objects:
        collection.objects.link(obj)
    bpy.data.batch_remove(data_to.scenes)


def load_model(asset: Asset) -> None:
    collection: Rna = bpy.context.collection or get_scene().collection
    extension = os.path.splitext(asset.path)[1].lower()
    if extension != ".blend":
        if get_operator(IMPORT_OPERATORS[extension])(filepath=asset.path) != {"FINISHED"}:
            raise RuntimeError("Blender's importer did not finish")
    elif asset.datablock_path:
        datablock = append_asset_datablock(asset)
        members = collection.children if isinstance(datablock, bpy.types.Collection) else collection.objects
        members.link(datablock)
    else:
        append_blend_file(asset.path, collection)


def import_model(call: CallContext, asset: Asset, location: Sequence[float], size: float) -> ToolResult:
    """Import `asset`, and return its `bounds`.

    If set, `location` becomes the bottom center of its bounding box, and `size` the longest side.
    """
    existing_objects = set(get_blend_data().objects)
    load_model(asset)
    update_view_layer()
    added_objects = [obj for obj in get_scene().objects if obj not in existing_objects]

    def measure_bounds() -> Array | None:
        objects = [obj for obj in added_objects if obj.visible_get()] or added_objects
        return merge_bounds(compute_geometry_bounds(list(read_evaluated_geometry(call, objects).values())))

    bounds = measure_bounds()
    if bounds is None:
        if not any(obj.type == "ARMATURE" for obj in added_objects):
            raise RuntimeError("it contains no geometry")
        return ToolResult({})
    longest_side = float((bounds[1] - bounds[0]).max())
    if location or size:
        scale = size / longest_side if size and longest_side else 1
        bottom_center = np.array([*bounds.mean(0)[:2], bounds[0, 2]])
        target = validate_point(location, "location") if location else bottom_center
        translation = target - scale * bottom_center
        transform = mathutils.Matrix.Translation(translation.tolist()) @ mathutils.Matrix.Scale(scale, 4)
        for obj in added_objects:
            if not obj.parent:
                obj.matrix_world = transform @ obj.matrix_world
        update_view_layer()
        bounds = measure_bounds()
    length_meters = longest_side * get_meters_per_unit()
    max_plausible_meters = 10 if asset.path.lower().endswith(".stl") else 100
    warnings = []
    if not size and not 0.001 <= length_meters <= max_plausible_meters:
        warnings.append(
            f"The model is {length_meters:.4g} m long, so the file may use another unit, such as mm. "
            "`size` sets its length."
        )
    fields = {"bounds": serialize_bounds(create_empty_bounds(0) if bounds is None else bounds[None])}
    return ToolResult(fields, warnings=warnings)


# ---------------------------------------- HDRIs and textures ----------------------------------------

REAL_SCALE_UV_MAP_NAME = "Real scale"
MAX_REUSABLE_UV_STRETCH = 1.3


def load_image(path: str, is_data: bool = False) -> Rna:
    image = get_blend_data().images.load(path)
    if not image.size[0]:
        raise RuntimeError(f"{os.path.basename(path)} is not an image that Blender can read")
    if is_data:
        image.colorspace_settings.is_data = True
    return image


def add_shader_node(
    tree: Rna, type_suffix: str, column: int, row: int, source: Rna = None, input_key: str | int = 0
) -> Rna:
    """Add a `ShaderNode<type_suffix>` on a grid whose columns run leftward. Link `source` to its input `input_key`."""
    node = tree.nodes.new("ShaderNode" + type_suffix)
    node.location = -300 * column, 300 - 300 * row
    if source:
        tree.links.new(source, node.inputs[input_key])
    return node


def import_hdri(asset: Asset) -> None:
    """Make `asset` the world of the scene."""
    if asset.datablock_path:
        get_scene().world = append_asset_datablock(asset)
        return
    world = enable_nodes(get_blend_data().worlds.new(asset.name))
    tree = world.node_tree
    coordinates = add_shader_node(tree, "TexCoord", 3, 0)
    mapping = add_shader_node(tree, "Mapping", 2, 0, coordinates.outputs["Generated"])
    environment = add_shader_node(tree, "TexEnvironment", 1, 0, mapping.outputs[0])
    environment.image = load_image(asset.path)
    tree.links.new(environment.outputs[0], find_node_by_type(tree, "BACKGROUND").inputs[0])
    get_scene().world = world


def ensure_real_scale_uvs(obj: Rna) -> tuple[str, float]:
    """Return the name of a UV map of `obj` with uniform texel density, and the length of one UV unit in meters.

    The active UV map is used if its stretch is low. Otherwise a box projection is written: each face is projected, in
    meters, along the dominant axis of its normal.
    """
    mesh = obj.data
    mesh_data = MeshData().read_mesh(mesh, MeshDetail.APPEARANCE)
    scale = np.array(obj.matrix_world.to_scale())
    points = mesh_data.points * scale * get_meters_per_unit()  # (vertex_count, 3)
    if mesh_data.uvs is not None and len(mesh_data.triangles):
        corners = points[mesh_data.triangles]  # (triangle_count, 3, 3)
        uv_area = abs(compute_signed_uv_areas(mesh_data.uvs)).sum()
        if uv_area > 0 and compute_uv_stretch(corners, mesh_data.uvs.astype("f8")) < MAX_REUSABLE_UV_STRETCH:
            surface_area = compute_norm(compute_area_vectors(corners)).sum()
            return mesh.uv_layers.active.name, math.sqrt(surface_area / uv_area)
    normals = read_property_array(mesh.polygon_normals, "vector", "f4", 3) / (scale + 1e-30)  # (face_count, 3)
    dominant_axes = abs(normals).argmax(1).repeat(read_property_array(mesh.polygons, "loop_total", "i4"))
    plane_axes = np.array([[1, 2], [0, 2], [0, 1]])[dominant_axes]  # (corner_count, 2)
    uvs = np.take_along_axis(points[mesh_data.corner_vertices], plane_axes, axis=1)
    layer = mesh.uv_layers.get(REAL_SCALE_UV_MAP_NAME) or mesh.uv_layers.new(name=REAL_SCALE_UV_MAP_NAME)
    mesh.attributes[layer.name].data.foreach_set("vector", uvs.astype("f4").ravel())
    return layer.name, 1.0


def create_textured_material(name: str, images: Json, uv_map: str, uv_scale: Sequence[float]) -> Rna:
    """Create a Principled BSDF material from `images` by role, which repeat `uv_scale` times per unit of `uv_map`."""
    material = enable_nodes(get_blend_data().materials.new(name))
    tree = material.node_tree
    shader = find_node_by_type(tree, "BSDF_PRINCIPLED")
    coordinates = add_shader_node(tree, "UVMap", 5, 0)
    coordinates.uv_map = uv_map
    mapping = add_shader_node(tree, "Mapping", 4, 0, coordinates.outputs[0])
    mapping.inputs["Scale"].default_value = *uv_scale, 1
    for row, (role, image) in enumerate(images.items()):
        texture = add_shader_node(tree, "TexImage", 3, row, mapping.outputs[0])
        texture.image = image
        output = texture.outputs["Color"]
        if role == "normal_directx":
            invert_green = add_shader_node(tree, "VectorMath", 2, row, output)
            invert_green.operation = "MULTIPLY_ADD"
            invert_green.inputs[1].default_value = 1, -1, 1
            invert_green.inputs[2].default_value = 0, 1, 0
            output = invert_green.outputs[0]
        if role in ("normal", "normal_directx"):
            normal_map = add_shader_node(tree, "NormalMap", 1, row, output, "Color")
            normal_map.uv_map = uv_map
            tree.links.new(normal_map.outputs[0], shader.inputs["Normal"])
        elif role == "height":
            displacement = add_shader_node(tree, "Displacement", 1, row, output, "Height")
            displacement.inputs["Scale"].default_value = 0.01 / get_meters_per_unit()
            tree.links.new(displacement.outputs[0], find_node_by_type(tree, "OUTPUT_MATERIAL").inputs["Displacement"])
        else:
            tree.links.new(output, shader.inputs["Base Color" if role == "color" else role.title()])
    return material


def import_texture(transaction: Transaction, asset: Asset, targets: Sequence[Rna], size: float) -> ToolResult:
    """Replace the materials of the mesh objects `targets` with `asset`. If set, `size` is a tile's longest side."""
    tile_meters = list(asset.tile_size) or [1.0, 1.0]
    if size:
        tile_meters = [side / max(tile_meters) * size * get_meters_per_unit() for side in tile_meters]
    map_paths = dict(asset.texture_maps)
    if "normal" in map_paths:
        map_paths.pop("normal_directx", None)
    images = {role: load_image(path, is_data=role != "color") for role, path in map_paths.items()}
    appended_material = append_asset_datablock(asset) if asset.datablock_path else None
    get_or_create_material = functools.cache(functools.partial(create_textured_material, asset.name, images))
    for obj in targets:
        all_objects = get_blend_data().objects
        if obj.data.users > 1 and any(other.data == obj.data and other not in targets for other in all_objects):
            obj.data = obj.data.copy()  # so that the other users of the mesh keep their materials
        transaction.record_assignment(obj.data, "materials")
        material = appended_material
        if not material:
            uv_map, meters_per_uv_unit = ensure_real_scale_uvs(obj)
            uv_scale = tuple(float(f"{meters_per_uv_unit / side:.4g}") for side in tile_meters)
            material = get_or_create_material(uv_map, uv_scale)
        obj.data.materials.clear()
        obj.data.materials.append(material)
        obj.material_slots[0].link = "DATA"
        obj.update_tag()
    if asset.tile_size or size or asset.datablock_path:
        return ToolResult({})
    return ToolResult({}, warnings=["The texture's real size is unknown, so one tile is 1 m. `size` overrides that."])


def resolve_texture_targets(patterns: Sequence[str]) -> list[Object]:
    """Return the mesh objects in the assemblies that match `patterns`, the `onto` argument."""
    targets = [obj for obj in get_assembly_members(resolve_datablocks(patterns, "objects")) if obj.type == "MESH"]
    if not targets:
        raise ToolError(
            f"Nothing was imported: for a texture, `onto` must name mesh objects, got {quote_value(list(patterns))}."
        )
    linked_names = [obj.name for obj in targets if obj.library or (obj.data and obj.data.library)]
    if linked_names:
        raise ToolError(f"Nothing was imported: {summarize_names(linked_names)} is linked. Make it local first.")
    return targets


# ---------------------------------------- Import transaction ----------------------------------------


def check_import_size(size: float) -> None:
    if size < 0:
        raise ToolError(f"Nothing ran: `size` must be positive, or 0 for the original size, got {size}.")


def pack_new_images(existing_images: set[Any]) -> list[str]:
    """Pack the images that are not in `existing_images`. Return the names of those whose files are missing."""
    missing_names = []
    for image in set(get_blend_data().images) - existing_images:
        if image.source in ("FILE", "TILED") and not image.packed_file and not image.library:
            try:
                image.pack()
            except RuntimeError:
                missing_names.append(image.name)
    return sorted(missing_names)


def format_import_error(error: Exception) -> str:
    """Return the last message line of `error`. An importer that is written in Python reports a whole traceback."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith(("Location:", " "))]
    return truncate_middle(lines[-1].removeprefix("Error: ").rstrip("."), 300) if lines else type(error).__name__


@operation(is_mutating=True, truncation_hint="blender_state lists the rest.")
def import_asset(
    call: CallContext,
    *,
    source: str | Sequence[Any],
    extra_directories: Sequence[str],
    onto: Sequence[str],
    location: Sequence[float],
    size: float,
) -> ToolResult:
    """Import `source`, which is a path, a local asset ID, or the fields of an Asset, in one transaction."""
    if isinstance(source, str):
        asset = resolve_asset(source, extra_directories, call.raise_if_cancelled)
    else:
        asset = Asset(*source)
    check_import_size(size)
    if onto and asset.asset_type != "texture":
        raise ToolError(f"Nothing was imported: `onto` requires a texture, but `source` has type {asset.asset_type!r}.")
    texture_targets = resolve_texture_targets(onto) if asset.asset_type == "texture" else []
    transaction = Transaction(call, f"Import {asset.name}")
    transaction.begin(may_change_undetectably=True)
    transaction.watch_store(ToolSettingsStore)
    existing_images = set(get_blend_data().images)
    existing_libraries = set(get_blend_data().libraries)
    try:
        with (
            capture_output([OutputBuffer("stdout"), OutputBuffer("stderr")]),
            override_window_context(use_viewport=True),
        ):
            if not set_object_mode("OBJECT"):
                raise ToolError(f"Blender cannot switch from {get_object_mode()} mode to OBJECT mode")
            if asset.asset_type == "model":
                result = import_model(call, asset, location, size)
            elif asset.asset_type == "texture":
                result = import_texture(transaction, asset, texture_targets, size)
            elif asset.asset_type == "hdri":
                import_hdri(asset)
                result = ToolResult({})
            else:
                node_group = append_asset_datablock(asset)
                node_group.use_fake_user = True
                result = ToolResult({"node_group": node_group.name})
            missing_image_names = pack_new_images(existing_images)
            new_libraries = set(get_blend_data().libraries) - existing_libraries
            bpy.data.batch_remove([library for library in new_libraries if not library.users_id])
        call.raise_if_cancelled()
    except Exception as error:  # an importer can raise any exception
        rollback_message, outcome = transaction.roll_back()
        if outcome is Outcome.FAILED and not isinstance(error, ToolError):
            outcome = Outcome.UNREADABLE
        message = f"Could not import {asset.path}: {format_import_error(error)}. {rollback_message}"
        raise ToolError(message, outcome) from None
    warnings = list(result.warnings)
    if missing_image_names:
        warnings.append(f"The files of the textures {summarize_names(missing_image_names)} are missing.")
    changes = transaction.commit(transaction.detect_changes())
    return ToolResult({"changes": changes} | result.fields | omit_empty(unit=get_length_unit()), warnings=warnings)


# ======================================== RPC server (audit) ========================================
# Receives an RpcRequest from the add-on's socket or from a pipe, runs its operation, and returns an RpcResponse. No
# exception escapes `dispatch_request`, and no request runs twice.

# ---------------------------------------- Request dispatch ----------------------------------------

CLIENT_STATES: dict[str, ClientState] = {}  # by client ID, least recently used first
MAX_TRACKED_CLIENTS = 64  # also limits the tracked connections


def get_client_state(client_id: str) -> ClientState:
    CLIENT_STATES[client_id] = CLIENT_STATES.pop(client_id) if client_id in CLIENT_STATES else ClientState(client_id)
    evict_oldest_entries(CLIENT_STATES, MAX_TRACKED_CLIENTS)
    return CLIENT_STATES[client_id]


def triggers_frame_handlers(request: RpcRequest) -> bool:
    """Return whether `request` is for a tool that evaluates other frames in this Blender, which has frame handlers."""
    arguments = request.arguments
    has_frames = arguments.get("frame") is not None or arguments.get("frames")
    return bool(request.operation in TOOLS and has_frames and has_foreign_frame_handlers())


def run_operation(call: CallContext, spec: OperationSpec) -> RpcResponse:
    """Run the handler of `spec`, and attribute the resulting depsgraph updates to `call`."""
    change_source = ChangeSource.MUTATING_CALL if spec.is_mutating else ChangeSource.READ_ONLY_CALL
    try:
        with change_tracker.attribute_changes_to(change_source):
            try:
                needs_revert = triggers_frame_handlers(call.request)
                with revert_frame_handler_edits(call) if needs_revert else contextlib.nullcontext():
                    return RpcResponse(spec.handler(call, **call.request.arguments))
            finally:
                change_tracker.register_handlers()
                with override_window_context():
                    update_view_layer()
    except ToolError as error:
        return RpcResponse.from_error(error)


def dispatch_request(request: RpcRequest, is_cancelled: Callable[[], bool]) -> RpcResponse:
    """Run `request`, unless it is already cancelled. An unexpected exception becomes an error response."""
    if is_cancelled():
        return RpcResponse.from_error(CANCELLED_BEFORE_START)
    try:
        return execute_request(request, is_cancelled)
    except Exception as error:
        traceback.print_exc()
        message = f"{request.operation} failed inside Blender ({format_error(error, 1000)}). Check with blender_state."
        if not OPERATIONS[request.operation].is_mutating:
            return RpcResponse.from_error(message)
        change_tracker.record_untracked_change()
        return RpcResponse.from_error(ToolError(message, Outcome.UNREPEATABLE))


def execute_request(request: RpcRequest, is_cancelled: Callable[[], bool]) -> RpcResponse:
    """Detect external changes, run the operation of `request`, and build the complete response."""
    if request.working_directory:
        try:
            os.chdir(request.working_directory)
        except OSError as error:
            return RpcResponse.from_error(
                f"Nothing ran: cannot enter the working directory {request.working_directory}: {error.strerror}."
            )
    spec = OPERATIONS[request.operation]
    reports_to_client = bool(spec.truncation_hint)  # an operation without a hint is internal
    client = get_client_state(request.client_id)
    call = CallContext(request, client, is_cancelled)
    change_tracker.begin_call(client.client_id)
    with override_window_context():
        update_view_layer()  # the operation has not run yet, so every pending update is an external change
        snapshot = change_tracker.detect_external_changes()
        change_tracker.clear_tags()
        is_same_load = client.last_load_count == len(change_tracker.load_client_ids)
        external_changes: Json = {}
        if reports_to_client and client.last_snapshot and is_same_load:
            external_changes = describe_external_changes(client.last_snapshot, snapshot, call.truncator)
        fingerprint_before = compute_scene_fingerprint() if request.is_traced else ""
        response = run_operation(call, spec)
    is_final = reports_to_client and (bool(response.error) or not call.is_intermediate)
    if is_final:
        client.record_reported_state()
    run_post_call_tasks(spec)
    file_mismatch = call.describe_file_mismatch()
    if response.error:
        response = response._replace(error=build_error_text(call, response.error, external_changes))
    elif is_final:
        fields, image, warnings = response.result
        warnings = [*filter(None, [file_mismatch, checkpoint_store.pop_recovery_error()]), *warnings]
        result = ToolResult(fields | omit_empty(meanwhile=external_changes), image, warnings)
        response = RpcResponse(call.truncator.finalize_result(result, spec.truncation_hint))
    trace = None
    if request.is_traced:
        fingerprints = fingerprint_before, compute_scene_fingerprint()
        trace = CallTrace(*fingerprints, bpy.data.filepath, call.script_source, bool(external_changes))
    return response._replace(
        known_identity=call.known_identity if file_mismatch else get_blender_identity(),
        trace=trace,
        pushed_undo_step=call.pushed_undo_step,
    )


def build_error_text(call: CallContext, error: str, external_changes: Json) -> str:
    """Return `error`, truncated and followed by any failure to write a recovery copy and by `external_changes`."""
    lines = [truncate_middle(error, MAX_RESPONSE_CHARS - 5000), checkpoint_store.pop_recovery_error()]
    if external_changes:
        summary = to_compact_json(call.truncator.truncate(external_changes, 4000))
        lines.append(f"Meanwhile, the user or another client has edited: {summary}")
    return "\n".join(filter(None, lines))


def run_post_call_tasks(spec: OperationSpec) -> None:
    checkpoint_store.record_call_end()
    image_undo_guard.record_edit_steps()
    if spec.is_mutating and not bpy.app.background:
        change_tracker.expect_deferred_update()
        for timer in (run_recovery_timer, keep_dirty_images_loaded):
            unregister_timer(timer)
            bpy.app.timers.register(timer, first_interval=0.05, persistent=True)


def run_recovery_timer() -> float | None:
    with override_window_context():
        return checkpoint_store.write_recovery_if_due()


@operation()
def describe_blender(call: CallContext, *, uses_socket: bool, use_fast_timer: bool) -> ToolResult:
    """Return the version, the open file and the missing hooks, for `doctor`."""
    fields = {
        "version": bpy.app.version_string,
        "file": bpy.data.filepath,
        "has_fast_timer": use_fast_timer and shorten_addon_poll_interval(),
    }
    return ToolResult(fields, warnings=describe_missing_hooks(uses_socket))


@operation()
def persist_session_scene(call: CallContext, *, path: str, previous_state_key: str) -> ToolResult:
    """Write a session's unsaved work to `path`, or delete `path` if there is none.

    `previous_state_key` is what the previous call returned. Nothing is done if the key is unchanged.
    """
    state_key = f"{get_blender_identity()} {change_tracker.revision} {change_tracker.file_stamp}"
    if state_key != previous_state_key:
        if change_tracker.has_unsaved_work():
            write_blend_copy(path)
        else:
            remove_path(path)
    return ToolResult({"file": bpy.data.filepath, "file_stamp": change_tracker.file_stamp, "state_key": state_key})


# ---------------------------------------- Add-on transport ----------------------------------------


class MessageKind(str, enum.Enum):
    """The messages on the add-on's socket.

    Sent       Response  Meaning
    HELLO      READY     Check that the Blender-side half is loaded.
    UPLOAD     READY     Store one part of a long request ahead of its CALL.
    CALL       CHUNK     Run the attached or uploaded request, unless its sequence number has been seen.
    FETCH      CHUNK     Return more of a call's response. If that CALL has not arrived, it never runs.
    any        ABSENT    The Blender-side half is not loaded, so nothing ran.
    """

    HELLO = "hello"
    UPLOAD = "upload"
    CALL = "call"
    FETCH = "fetch"
    READY = "ready"
    CHUNK = "chunk"
    ABSENT = "absent"


class RpcEnvelope(NamedTuple):
    kind: MessageKind
    connection_id: str
    sequence_number: int  # increases with each call on the connection
    position: int = 0  # the index of the part for UPLOAD, or the offset in the response for FETCH
    max_chars: int = 0  # the maximum length of the returned chunk
    payload: Any = None  # an RpcRequest for CALL, or one part of a compressed request for UPLOAD


class AddonResponse(NamedTuple):
    kind: MessageKind
    chunk: str = ""  # a slice of the RpcResponse's JSON text
    total_length: int = 0  # of the whole text
    checksum: int = 0  # the CRC-32 of the whole text
    idle_seconds: float = 0  # how long Blender was idle before the message
    handling_seconds: float = 0  # how long Blender took to handle the message


RESPONSE_CACHE: dict[str, tuple[int, str]] = {}  # by connection ID: the latest sequence number and its JSON response
PENDING_UPLOADS: dict[str, list[str]] = {}  # by connection ID: the parts of the next request


def make_disconnect_check() -> Callable[[], bool]:
    """Return a function that tells whether the host has closed the current request's socket, which cancels the call.

    No data follows a request, so a readable socket is a closed one.
    """
    request_socket = find_request_socket()

    def is_disconnected() -> bool:
        try:
            return bool(request_socket and select.select([request_socket], [], [], 0)[0])
        except (OSError, ValueError):
            return True

    return is_disconnected


class ThrottleDetector:
    """Distinguishes OS throttling from a busy Blender: a throttled one's CPU time is under 10% of wall time."""

    def __init__(self) -> None:
        self.reset_clocks()

    def reset_clocks(self) -> None:
        self.start_wall_time = time.monotonic()
        self.start_cpu_time = time.process_time()

    def get_idle_seconds(self) -> float:
        """Return the wall time since the last reset, or 0 if Blender was busy during it."""
        wall_seconds = time.monotonic() - self.start_wall_time
        cpu_seconds = time.process_time() - self.start_cpu_time
        return wall_seconds if cpu_seconds < 0.1 * wall_seconds else 0


throttle_detector = ThrottleDetector()


def handle_rpc_message(envelope_json: str) -> Json:
    """Handle one RpcEnvelope, and return the fields of an AddonResponse. The add-on's requests call this function."""
    try:
        response = handle_envelope(RpcEnvelope(*json.loads(envelope_json)))
        return response._asdict() | {"kind": response.kind.value}
    finally:
        throttle_detector.reset_clocks()


def handle_envelope(envelope: RpcEnvelope) -> AddonResponse:
    idle_seconds = throttle_detector.get_idle_seconds()
    start_time = time.monotonic()
    if envelope.kind == MessageKind.HELLO:
        return AddonResponse(MessageKind.READY)
    if envelope.kind == MessageKind.UPLOAD:
        earlier_parts = PENDING_UPLOADS.pop(envelope.connection_id, [])[: envelope.position]
        PENDING_UPLOADS[envelope.connection_id] = [*earlier_parts, envelope.payload]
        evict_oldest_entries(PENDING_UPLOADS, MAX_TRACKED_CLIENTS)
        return AddonResponse(MessageKind.READY)
    response_json = run_call_once(envelope)
    return AddonResponse(
        MessageKind.CHUNK,
        chunk=response_json[envelope.position : envelope.position + envelope.max_chars],
        total_length=len(response_json),
        checksum=zlib.crc32(response_json.encode()),
        idle_seconds=idle_seconds,
        handling_seconds=time.monotonic() - start_time,
    )


def run_call_once(envelope: RpcEnvelope) -> str:
    """Return the JSON response for the sequence number of a CALL or FETCH `envelope`.

    The first message with that number determines the response, and later ones read it from RESPONSE_CACHE.
    """
    cached_number, response_json = RESPONSE_CACHE.get(envelope.connection_id, (0, ""))
    if envelope.sequence_number <= cached_number:
        return response_json
    uploaded_text = "".join(PENDING_UPLOADS.pop(envelope.connection_id, []))
    if envelope.kind == MessageKind.CALL:
        request = envelope.payload or json.loads(zlib.decompress(base64.b64decode(uploaded_text)))
        response = dispatch_request(RpcRequest.from_json(request), make_disconnect_check())
    else:
        response = RpcResponse.from_error("The call was cancelled or lost before Blender started it. Nothing ran.")
    if bpy.app.background:  # timers do not run in background mode, so none would write the copy later
        checkpoint_store.write_recovery_if_due(force=True)
    response_json = json.dumps(response)
    RESPONSE_CACHE.pop(envelope.connection_id, None)  # so that the new entry is evicted last
    RESPONSE_CACHE[envelope.connection_id] = envelope.sequence_number, response_json
    evict_oldest_entries(RESPONSE_CACHE, MAX_TRACKED_CLIENTS)
    return response_json


# ---------------------------------------- Pipe transport ----------------------------------------
# A headless Blender reads one request per line and writes one response per line. Any input during a call cancels it:
# an empty line, or the end of the pipe. The main thread does the reading, because of THREADS_CRASH_OPERATORS.

PIPE_CHUNK_BYTES = 2**16
ORPHAN_TIMEOUT_SECONDS = 60  # how long an uninterruptible call may outlive the host process


class RequestReader:
    def __init__(self, stream: io.RawIOBase) -> None:
        self.stream = stream
        self.buffer = b""

    def has_input(self, timeout: float | None = 0) -> bool:
        return bool(self.buffer or select.select([self.stream], [], [], timeout)[0])

    def read_line(self) -> bytes | None:
        """Return the next line without its newline, or None once the host has closed the pipe."""
        chunks = [self.buffer]
        while b"\n" not in chunks[-1]:
            chunk = self.stream.read(PIPE_CHUNK_BYTES)
            if not chunk:
                return None
            chunks.append(chunk)
        line, _, self.buffer = b"".join(chunks).partition(b"\n")
        return line


def open_request_reader(parent: ParentChannel) -> RequestReader:
    """Return a reader of `parent`'s requests, and start the watchdog that ends this process after the parent exits."""

    def wait_for_disconnect() -> None:
        select.select([parent.output], [], [])  # a pipe's write end becomes readable once its read end is closed

    if os.name != "nt":
        start_exit_watchdog(wait_for_disconnect, ORPHAN_TIMEOUT_SECONDS)
        return RequestReader(parent.input)

    def copy_into_socket() -> None:  # Windows cannot `select` on a pipe
        with sender:
            while chunk := parent.input.read(PIPE_CHUNK_BYTES):
                sender.sendall(chunk)

    sender, receiver = socket.socketpair()
    sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    start_exit_watchdog(copy_into_socket, ORPHAN_TIMEOUT_SECONDS)
    return RequestReader(receiver.makefile("rb", buffering=0))


def open_startup_file(path: str, original_path: str | None, file_stamp: Sequence[int] | None) -> None:
    """Open the .blend or model file at `path`.

    Unless `original_path` is None, `path` is an edited copy of that file, which was loaded when it had `file_stamp`.
    """
    try:
        if original_path is not None:
            open_copy_as(path, original_path)
            change_tracker.set_file_stamp(file_stamp and tuple(file_stamp))
            checkpoint_store.record_change()
        elif os.path.splitext(path)[1].lower() in IMPORT_OPERATORS:
            bpy.ops.wm.read_homefile(use_empty=True)
            placeholder_call = CallContext(RpcRequest("", {}, "", None), ClientState(""), lambda: False)
            import_model(placeholder_call, Asset("", "model", path), (), 0)
        else:
            bpy.ops.wm.open_mainfile(filepath=path)
    except Exception as error:  # an importer can raise any exception
        raise ToolError(f"Blender cannot read {path}: {format_import_error(error)}. Nothing ran.") from None


@child_entry_point
def serve_pipes(parent: ParentChannel, startup_file: Sequence[Any]) -> ToolResult:
    """Serve `parent`'s requests until it closes the pipe. The result names the recovery copy, if one was needed."""
    path, original_path, file_stamp = startup_file
    if bpy.app.version < (4, 5):
        raise ToolError(f"This is Blender {bpy.app.version_string}, and --headless needs 4.5 or later. Nothing ran.")
    change_tracker.register_handlers()
    with change_tracker.attribute_changes_to(ChangeSource.READ_ONLY_CALL):
        if path:
            open_startup_file(path, original_path, file_stamp)
        update_view_layer()
    reader = open_request_reader(parent)
    parent.send_response(RpcResponse(ToolResult({}), known_identity=get_blender_identity()))
    while True:
        if not reader.has_input(timeout=checkpoint_store.write_recovery_if_due()):
            continue
        line = reader.read_line()
        if line is None:
            break
        if line:  # an empty line here cancels a call that has already ended
            parent.send_response(dispatch_request(RpcRequest.from_json(json.loads(line)), reader.has_input))
    return ToolResult(
        {"recovery": checkpoint_store.write_recovery_copy()} if change_tracker.has_unsaved_agent_edits else {}
    )


# ****************************** End of the Blender-side half ******************************

with open(__file__, encoding="utf-8-sig") as source_file:
    BLENDER_SIDE_SOURCE = source_file.read().partition("\n# " + "*" * 30 + " End of the Blender-side half")[0]


# ======================================== Blender connections (audit) ========================================
# The RPC clients: one for the add-on's socket, and one for the pipes of a headless Blender. A connection carries one
# request at a time, and never sends a request twice.

# ---------------------------------------- Connection interface ----------------------------------------

CANCEL_POLL_SECONDS = 0.05  # how often a blocked thread checks its cancel event


class PendingRequest:
    """The sender's control over one request. Setting `cancel_event` cancels it.

    A connection calls `commit` before it transmits any of the request. That raises ToolError if the sender has
    withdrawn the request, and otherwise prevents a later withdrawal. It may be called repeatedly.
    """

    def __init__(self, cancel_event: threading.Event, commit: Callable[[], None] = lambda: None) -> None:
        self.cancel_event = cancel_event
        self.commit = commit

    def is_cancelled(self) -> bool:
        return self.cancel_event.is_set()


class BlenderConnection:
    """A connection to one Blender. `run_request` is not thread-safe: JobRegistry lets one job use it at a time."""

    timeout_message = "Blender has not responded yet, so nothing ran. Try again."
    uses_socket = False

    def __init__(self) -> None:
        self.last_identity: BlenderIdentity | None = None
        self.is_request_running = False

    def run_request(self, pending_request: PendingRequest, request: RpcRequest) -> RpcResponse:
        """Send `request` and return its response. A failure of the connection is returned as an error response."""
        self.is_request_running = True
        try:
            response = self.send_request(pending_request, request)
        except ToolError as error:
            return RpcResponse.from_error(error)
        finally:
            self.is_request_running = False
        self.last_identity = response.known_identity or self.last_identity
        return response

    def send_request(self, pending_request: PendingRequest, request: RpcRequest) -> RpcResponse:
        """Commit and transmit `request`, and return its response. Raise ToolError if the connection fails."""
        raise NotImplementedError

    def close(self) -> str:
        """Close the connection. Return the path of the recovery copy that Blender wrote as it exited, or ""."""
        return ""

    def describe_recovery_state(self) -> str:
        """Return sentences, with a leading space, on what can be recovered from a Blender that has exited."""
        identity = self.last_identity
        if not identity:
            return ""
        recovery_paths = list_blend_files(identity.recovery_directory, f"*.{identity.instance_id}.*")
        if recovery_paths:
            age_seconds = time.time() - os.path.getmtime(recovery_paths[0])
            return (
                f" The newest recovery copy is {recovery_paths[0]}, written {age_seconds:.0f} s ago; "
                "unsaved edits after that are lost. Open it with bpy.ops.wm.open_mainfile and save under a new name."
            )
        if identity.has_unsaved_changes:
            return " Your unsaved edits are lost: no recovery copy had been written yet."
        return " You had no unsaved edits."


# ---------------------------------------- Add-on connection ----------------------------------------
# A request passes through these states:
#
#   State       Ends with                                  On failure
#   waiting     READY in response to HELLO                 nothing ran
#   committed   all UPLOADs sent, and a socket connected   nothing ran, but the request can no longer be withdrawn
#   sent        the first CHUNK, or a timeout              it may have run, so only FETCH is sent from here on
#   fetching    the last CHUNK, with a valid checksum      Blender has exited; the error says what can be recovered

CONNECT_TIMEOUT_SECONDS = 5
HANDSHAKE_TIMEOUT_SECONDS = 12  # after this, the port is reported as silent
UPLOAD_TIMEOUT_SECONDS = 60
FIRST_CHUNK_TIMEOUT_SECONDS = 4
FETCH_TIMEOUTS_SECONDS = (5, 60)  # and then unlimited, because each abandoned FETCH stays in the add-on's short backlog
HANDSHAKE_TTL_SECONDS = 30  # how long a response counts as evidence that the add-on still owns the port
THROTTLE_THRESHOLD_SECONDS = 1.5  # an idle Blender with a higher latency is being throttled by the OS
MAX_CORRUPT_RESPONSES = 8  # per request
ADDON_READ_BYTES = 4096  # what the add-on reads from a socket at each timer tick
UPLOAD_PART_SIZE = 100_000  # characters; arrives within the add-on's request timeout, even with its stock timer
THROTTLE_WARNING = (
    "Blender is idle but slow to respond, as under macOS's App Nap. Keep its window visible, or run "
    "`defaults write org.blenderfoundation.blender NSAppSleepDisabled -bool YES` and restart it."
)


class ResponseTimeoutError(Exception):
    """No complete response arrived before the timeout or a cancellation."""


class MalformedResponseError(Exception):
    """The received data is not an AddonResponse. The message continues a sentence that starts with the address."""


def is_socket_open(connection: socket.socket) -> bool:
    try:
        return not select.select([connection], [], [], 0)[0] or bool(connection.recv(1, socket.MSG_PEEK))
    except (OSError, ValueError):
        return False


def encode_addon_request(code: str) -> bytes:
    """Return the request that makes the add-on execute the Python `code`."""
    return json.dumps({"type": "execute", "code": code, "strict_json": False}).encode() + b"\0"


def parse_addon_response(data: bytes) -> AddonResponse:
    """Parse and validate the add-on's NUL-terminated `data`, or raise MalformedResponseError."""
    try:
        message = json.loads(data[: data.index(0)])
        if message["status"] != "ok":
            last_line = message["message"].strip().splitlines()[-1]
            raise MalformedResponseError(f"responded with an error: {last_line[:300]}")
        unchecked = AddonResponse(**message["result"])
        return AddonResponse(
            MessageKind(unchecked.kind),
            str(unchecked.chunk),
            int(unchecked.total_length),
            int(unchecked.checksum),
            float(unchecked.idle_seconds),
            float(unchecked.handling_seconds),
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        behavior = f"sent {data[:40]!r}" if data else "closed the connection"
        raise MalformedResponseError(f"{behavior}, which is not the Blender Lab add-on's protocol") from None


class AddonConnection(BlenderConnection):
    """A connection to the Blender Lab add-on, which accepts one message per socket."""

    uses_socket = True

    def __init__(self, host: str, port: int, use_fast_timer: bool) -> None:
        super().__init__()
        self.host = "127.0.0.1" if host == "localhost" else host
        self.port = port
        self.use_fast_timer = use_fast_timer
        self.address = f"{self.host}:{port}"
        self.timeout_message = (
            f"{self.address} accepts connections but is silent, so nothing ran. Either Blender is busy (try again when "
            "it responds), or another MCP add-on has the port (disable it, and enable the Blender Lab MCP add-on)."
        )
        self.connection_id = os.urandom(8).hex()
        self.sequence_number = 0
        self.last_response_time = -math.inf
        self.max_chunk_chars = 2**20  # reduced if the add-on drops data that exceeds its send buffer
        self.throttle_warning_sent = False

    def encode_message(self, kind: MessageKind, position: int = 0, payload: object = None, **source: str) -> bytes:
        """Return the add-on request for one RpcEnvelope. `source` tells `load_and_call` where to find the source."""
        envelope = RpcEnvelope(kind, self.connection_id, self.sequence_number, position, self.max_chunk_chars, payload)
        code = build_call_code(handle_rpc_message, envelope, **source)
        if self.use_fast_timer and kind is MessageKind.HELLO:
            code = f"{get_function_source(shorten_addon_poll_interval)}\nshorten_addon_poll_interval(){code}"
        return encode_addon_request(code)

    def open_socket(self) -> socket.socket:
        try:
            connection = socket.create_connection((self.host, self.port), CONNECT_TIMEOUT_SECONDS)
        except socket.timeout:
            raise ResponseTimeoutError from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def exchange_message(
        self, connection: socket.socket, message: bytes, timeout: float, should_abort: Callable[[], bool]
    ) -> AddonResponse:
        """Send `message` on `connection` and return the response.

        Raise ResponseTimeoutError after `timeout` seconds, or once the polled `should_abort` returns True.
        """
        received = bytearray()
        deadline = time.monotonic() + timeout
        with contextlib.suppress(OSError):  # the incomplete data raises MalformedResponseError below
            connection.settimeout(UPLOAD_TIMEOUT_SECONDS)
            connection.sendall(message)
            while len(received) <= MAX_MESSAGE_BYTES and bytes(received.lstrip()[:1]) in (b"", b"{"):
                if select.select([connection], [], [], CANCEL_POLL_SECONDS)[0]:
                    data = connection.recv(2**20)
                    received += data
                    if not data or b"\0" in data:
                        break
                elif should_abort() or time.monotonic() > deadline:
                    raise ResponseTimeoutError
        is_truncated = received.startswith(b"{") and len(received) > 1000 and b"\0" not in received
        if is_truncated:
            self.max_chunk_chars = max(len(received) * 2 // 3, 500)
        response = parse_addon_response(bytes(received))
        self.last_response_time = time.monotonic()
        return response

    def send_message(self, message: bytes, timeout: float, should_abort: Callable[[], bool]) -> AddonResponse:
        """As `exchange_message`, on a new socket."""
        with self.open_socket() as connection:
            return self.exchange_message(connection, message, timeout, should_abort)

    def perform_handshake(self, pending_request: PendingRequest) -> None:
        """Verify that the add-on has the port, and load the Blender-side half.

        HELLO fits in one read, since it only names a file with the source. If Blender cannot read that file, the source
        is uploaded.
        """
        with temporary_directory() as directory:
            source_path = os.path.join(directory, SCRIPT)
            with open(source_path, "wb") as file:
                file.write(BLENDER_SIDE_SOURCE.encode())
            message = self.encode_message(MessageKind.HELLO, path=source_path)
            response = self.send_message(message, HANDSHAKE_TIMEOUT_SECONDS, pending_request.is_cancelled)
        pending_request.commit()
        if response.kind is MessageKind.ABSENT:
            self.upload_source(pending_request)

    def expire_handshake(self) -> None:
        self.last_response_time = -math.inf

    def upload_source(self, pending_request: PendingRequest) -> None:
        import bz2

        encoded_source = base64.b64encode(bz2.compress(BLENDER_SIDE_SOURCE.encode())).decode()
        for offset in range(0, len(encoded_source), UPLOAD_PART_SIZE):
            arguments = get_module_name(), offset, encoded_source[offset : offset + UPLOAD_PART_SIZE]
            code = f"{get_function_source(store_source_part)}\nresult = store_source_part(*{arguments!r})"
            self.send_message(encode_addon_request(code), UPLOAD_TIMEOUT_SECONDS, pending_request.is_cancelled)
        message = self.encode_message(MessageKind.HELLO, uploaded="yes")
        self.send_message(message, UPLOAD_TIMEOUT_SECONDS, pending_request.is_cancelled)

    def upload_request(self, pending_request: PendingRequest, request: RpcRequest) -> bool:
        """Upload a long `request` ahead of its CALL. Return False if the Blender-side half is not loaded."""
        encoded_request = base64.b64encode(zlib.compress(json.dumps(request).encode())).decode()
        for index, offset in enumerate(range(0, len(encoded_request), UPLOAD_PART_SIZE)):
            part = encoded_request[offset : offset + UPLOAD_PART_SIZE]
            message = self.encode_message(MessageKind.UPLOAD, index, part)
            if self.send_message(message, math.inf, pending_request.is_cancelled).kind is MessageKind.ABSENT:
                return False
        return True

    def prepare_call(self, pending_request: PendingRequest, request: RpcRequest) -> tuple[socket.socket, bytes]:
        """Return a connected socket and the short CALL message for `request`. If this raises, nothing ran."""
        call_message = self.encode_message(MessageKind.CALL, payload=request)
        try:
            if time.monotonic() - self.last_response_time > HANDSHAKE_TTL_SECONDS:
                self.perform_handshake(pending_request)
            pending_request.commit()
            if len(call_message) > ADDON_READ_BYTES:
                if not self.upload_request(pending_request, request):
                    self.perform_handshake(pending_request)
                    self.upload_request(pending_request, request)
                call_message = self.encode_message(MessageKind.CALL)
            return self.open_socket(), call_message
        except OSError as error:
            cause = self.describe_connect_error(error)
        except ResponseTimeoutError:
            cause = self.timeout_message
        except MalformedResponseError as error:
            advice = "Check that the add-on, and no other program, has this port (--port)."
            cause = f"{self.address} {error}. Nothing ran. {advice}"
        self.expire_handshake()
        raise ToolError(CANCELLED_BEFORE_START if pending_request.is_cancelled() else cause)

    def describe_connect_error(self, error: OSError) -> str:
        message = (
            f"Nothing is listening at {self.address} ({error.strerror}), so nothing ran. Blender must be running, with "
            "Preferences > System > Allow Online Access on and the Blender Lab MCP add-on enabled. If it was enabled "
            "before online access was allowed, press Start in the add-on's preferences, or restart Blender."
        )
        if self.last_identity and self.last_identity.has_unsaved_changes:
            message += self.describe_recovery_state()
        return message

    def send_request(self, pending_request: PendingRequest, request: RpcRequest) -> RpcResponse:
        for _ in range(2):  # ABSENT, as after a restart of Blender, means that nothing ran, so one retry is safe
            self.sequence_number += 1
            call_socket, call_message = self.prepare_call(pending_request, request)
            with call_socket:
                send_time = time.monotonic()
                try:
                    first_chunk = self.exchange_message(
                        call_socket, call_message, FIRST_CHUNK_TIMEOUT_SECONDS, pending_request.is_cancelled
                    )
                except (ResponseTimeoutError, MalformedResponseError):  # it may have run, so fetch its response
                    return self.collect_response(pending_request, call_socket, None)
                if first_chunk.kind is not MessageKind.ABSENT:
                    response = self.collect_response(pending_request, call_socket, first_chunk)
                    return self.warn_if_throttled(response, first_chunk, send_time)
            self.expire_handshake()
        raise ToolError(
            f"{self.address} does not keep the loaded module between requests, so nothing ran. Restart Blender."
        )

    def warn_if_throttled(self, response: RpcResponse, first_chunk: AddonResponse, send_time: float) -> RpcResponse:
        """Return `response`, with THROTTLE_WARNING the first time that an idle Blender has a high latency."""
        latency = self.last_response_time - send_time - first_chunk.handling_seconds
        if self.throttle_warning_sent or min(first_chunk.idle_seconds, latency) <= THROTTLE_THRESHOLD_SECONDS:
            return response
        self.throttle_warning_sent = True
        return append_warning(response, THROTTLE_WARNING)

    def collect_response(
        self, pending_request: PendingRequest, call_socket: socket.socket, first_chunk: AddonResponse | None
    ) -> RpcResponse:
        """Assemble the response to a CALL that was sent on `call_socket`, fetching the chunks that are missing."""

        def forward_cancellation() -> bool:
            if pending_request.is_cancelled():
                call_socket.close()  # Blender polls for this
            return False  # the response is still needed, since it says what ran

        response_json = ""
        corrupt_count = 0
        timeouts = iter(FETCH_TIMEOUTS_SECONDS)
        timeout: float = next(timeouts)
        received = first_chunk
        while not received or received.kind is not MessageKind.ABSENT:
            if received:
                response_json += received.chunk
                if len(response_json) >= received.total_length:
                    if response_json and zlib.crc32(response_json.encode(errors="replace")) == received.checksum:
                        return RpcResponse.from_json(json.loads(response_json))
                    response_json = ""
                    corrupt_count += 1
            if corrupt_count > MAX_CORRUPT_RESPONSES:
                cause = f"{corrupt_count} responses from {self.address} were corrupt."
                raise ToolError(f"{cause} The call may have run: check with blender_state.", Outcome.UNREPEATABLE)
            received = None
            forward_cancellation()
            try:
                message = self.encode_message(MessageKind.FETCH, len(response_json))
                received = self.send_message(message, timeout, forward_cancellation)
            except ResponseTimeoutError:
                timeout = next(timeouts, math.inf)
            except MalformedResponseError:
                corrupt_count += 1
                time.sleep(0.01 * corrupt_count)  # a crashing Blender still accepts connections for a moment
            except OSError:
                # Windows refuses connections once the backlog is full, so a Blender that holds the socket is only busy.
                watched_sockets = [call_socket] if call_socket.fileno() >= 0 else []
                if select.select(watched_sockets, [], [], 0.5)[0] or not is_socket_open(call_socket):
                    break
        self.expire_handshake()
        raise ToolError(
            f"Blender at {self.address} died or was closed during this call, which was not sent again."
            f"{self.describe_recovery_state()} Ask the user to start Blender, then call blender_state.",
            Outcome.UNREPEATABLE,
        )


# ---------------------------------------- Headless connection ----------------------------------------

EXIT_TIMEOUT_SECONDS = 60  # for a headless Blender to write its recovery copy and exit


def find_blender_executable(configured_path: str) -> str:
    """Return the executable that `configured_path` names, or else an installed Blender or a Python that has bpy."""
    import importlib.util
    import shutil

    if configured_path:
        path = os.path.expanduser(configured_path).rstrip("/")
        executable = shutil.which(path + "/Contents/MacOS/Blender" if path.endswith(".app") else path)
        if not executable:
            raise ToolError(
                f"There is no program at {configured_path}. Pass --blender with Blender, or a Python that has bpy."
            )
        return executable
    directories = ("/Applications", os.path.expanduser("~/Applications"))
    patterns = [directory + "/Blender*.app/Contents/MacOS/Blender" for directory in directories]
    patterns.append(os.path.join(os.environ.get("PROGRAMFILES", "/"), "Blender Foundation", "*", "blender.exe"))
    installed_paths = [path for pattern in patterns for path in sorted(glob.glob(pattern), reverse=True)]
    executable = installed_paths[0] if installed_paths else shutil.which("blender")
    if executable:
        return executable
    if importlib.util.find_spec("bpy"):
        return sys.executable
    raise ToolError("Found no Blender in /Applications, on PATH or as bpy. Install 4.5 or later, or pass --blender.")


class StartupFile(NamedTuple):
    """The file that a headless Blender opens when it starts."""

    path: str
    original_path: str | None = None  # if `path` is a copy: the file that it represents, or "" for an untitled scene
    file_stamp: Sequence[int] | None = None  # of `original_path`, when the scene was last loaded from it or saved to it


def find_error_line(stderr_lines: Iterable[bytes]) -> str:
    """Return the last of `stderr_lines` that reports an error, or else the last that is not blank."""
    lines = [line.decode(errors="replace").strip() for line in stderr_lines if line.strip()]
    error_lines = [line for line in lines if "Error: " in line]
    return (error_lines or lines or ["it exited immediately"])[-1]


class HeadlessConnection(BlenderConnection):
    """A connection to a child Blender, which starts at the first request and is restarted after a crash."""

    def __init__(self, executable: str, startup_file: StartupFile) -> None:
        super().__init__()
        self.executable = executable
        self.startup_file = startup_file
        self.process: subprocess.Popen[bytes] | None = None
        self.responses: queue.Queue[RpcResponse | None] = queue.Queue()  # None marks the end of the pipe

    def start_process(self) -> subprocess.Popen[bytes]:
        """Start Blender, and wait until it has opened `startup_file`. Raise ToolError if it cannot."""

        def read_responses(stream: IO[bytes], responses: queue.Queue[RpcResponse | None]) -> None:
            for message in filter(None, map(parse_child_message, stream)):
                responses.put(message.response)
            responses.put(None)

        executable = find_blender_executable(self.executable)
        try:
            process = start_blender_process(executable, ["--factory-startup"], serve_pipes, self.startup_file)
        except OSError as error:
            raise ToolError(f"Could not start {executable}: {error.strerror}. Pass another with --blender.") from None
        self.process = process
        self.responses = queue.Queue()
        threading.Thread(target=read_responses, args=(process.stdout, self.responses), daemon=True).start()
        stderr_tail: deque[bytes] = deque(maxlen=5)
        stderr_reader = threading.Thread(target=stderr_tail.extend, args=(process.stderr,), daemon=True)
        stderr_reader.start()
        startup_response = self.responses.get()
        if startup_response and not startup_response.error:
            self.last_identity = startup_response.known_identity
            return process
        self.close()
        if startup_response:
            raise ToolError(startup_response.error)
        stderr_reader.join(1)
        file_clause = f" with {self.startup_file.path}" if self.startup_file.path else ""
        raise ToolError(
            f"Could not start {executable} as a headless Blender (4.5 or later){file_clause}: "
            f"{find_error_line(stderr_tail)}. Nothing ran."
        )

    def send_request(self, pending_request: PendingRequest, request: RpcRequest) -> RpcResponse:
        pending_request.commit()
        process = self.process or self.start_process()
        if pending_request.is_cancelled():
            raise ToolError(CANCELLED_BEFORE_START)
        if process.poll() is not None:
            return self.restart_process("before this call, so nothing ran")
        send_line(process, json.dumps(request))
        is_cancellation_sent = False
        while process.poll() is None:
            try:
                response = self.responses.get(timeout=CANCEL_POLL_SECONDS)
            except queue.Empty:
                if pending_request.is_cancelled() and not is_cancellation_sent:
                    is_cancellation_sent = True
                    send_line(process, "")
                continue
            if not response:
                break
            return response
        return self.restart_process("during this call, which was not sent again")

    def get_restart_file(self) -> tuple[StartupFile, str]:
        """Return the file to open after a crash, and its description for the error message."""
        last_path = self.last_identity.filepath if self.last_identity else ""
        if os.path.isfile(last_path):
            return StartupFile(last_path), f"{last_path} as it was last saved.{self.describe_recovery_state()}"
        description = self.startup_file.path or "the default scene"
        return self.startup_file, f"{description}.{self.describe_recovery_state()}"

    def restart_process(self, time_clause: str) -> RpcResponse:
        """Restart a crashed Blender, and return the error response. `time_clause` says when it crashed."""
        self.startup_file, scene_description = self.get_restart_file()
        self.close()
        self.start_process()
        message = f"The headless Blender died {time_clause}. It was started again, with {scene_description}"
        response = RpcResponse.from_error(ToolError(message, Outcome.UNREPEATABLE))
        return response._replace(known_identity=self.last_identity)

    def close(self) -> str:
        """End Blender, and return the path of the recovery copy that it wrote as it exited, or "".

        During a request, Blender is killed after one second and no path is returned.
        """
        from subprocess import TimeoutExpired

        process = self.process
        if not process:
            return ""
        self.process = None
        is_idle = not self.is_request_running
        assert process.stdin
        with contextlib.suppress(OSError):  # the process has already exited
            process.stdin.close()
        try:
            process.wait(EXIT_TIMEOUT_SECONDS if is_idle else 1)
        except TimeoutExpired:
            process.kill()
            process.wait()
        return self.read_recovery_path() if is_idle else ""

    def read_recovery_path(self) -> str:
        """Return and log the recovery path in the final response of a Blender that has exited, or return ""."""
        try:
            final_response = self.responses.get(timeout=1)
        except queue.Empty:
            return ""
        recovery_path: str = final_response.result.fields.get("recovery", "") if final_response else ""
        if recovery_path:
            write_log(f"Unsaved work was kept in {recovery_path}")
        return recovery_path


# ======================================== Job scheduler ========================================
# Validates the arguments of a tool call, queues it for the Blender connection, and records it. A call that exceeds
# its response timeout continues as a background job.

# ---------------------------------------- Tool schemas ----------------------------------------
# A tool's input schema is derived from its signature. Arguments are coerced to the schema, because clients differ in
# how they encode values, and are then validated.

JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", Sequence: "array"}
CLIENT_INJECTED_ARGUMENTS = ("sessionId", "action", "chatInput", "toolCallId", "id")  # n8n adds these to each call
MAX_INTEGER_DIGITS = 400  # parsing an integer takes quadratic time


def build_type_schema(annotation: Any) -> Json:
    origin = get_origin(annotation)
    type_arguments = get_args(annotation)
    if origin is Annotated:
        return build_type_schema(type_arguments[0]) | {"description": type_arguments[1]}
    if origin is Union:  # Optional, which Python 3.9 also wraps around any parameter whose default is None
        return build_type_schema(type_arguments[0])
    if origin is Literal:
        return {"type": "string", "enum": list(type_arguments)}
    if origin is Sequence:
        return {"type": "array", "items": build_type_schema(type_arguments[0])}
    return {"type": JSON_TYPES[origin or annotation]}


@functools.cache
def build_input_schema(handler: Callable[..., Any]) -> Json:
    """Return the JSON schema of the keyword-only parameters of `handler`."""
    code = handler.__code__
    names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    annotations = get_type_hints(handler, include_extras=True)
    defaults = handler.__kwdefaults__ or {}
    properties = {name: build_type_schema(annotations[name]) for name in names}
    for name in names:
        if defaults.get(name):
            properties[name]["default"] = defaults[name]
    required = [name for name in names if name not in defaults]
    return {"type": "object", "properties": properties} | omit_empty(required=required)


def build_tool_definition(name: str) -> Json:
    """Return the entry of the tool `name` in the result of `tools/list`."""
    spec = TOOLS[name]
    return {
        "name": name,
        "description": " ".join((spec.handler.__doc__ or "").split()),
        "inputSchema": build_input_schema(spec.handler),
        "annotations": {
            "title": spec.title,
            "readOnlyHint": not spec.is_mutating,
            "destructiveHint": spec.is_mutating,
            "idempotentHint": not spec.is_mutating,
            "openWorldHint": spec.is_open_world,
        },
    }


def parse_json(data: str | bytes) -> Any:
    """Parse `data`. Raise ValueError for invalid JSON, NaN, Infinity, a huge integer or excessive nesting."""

    def parse_integer(text: str) -> int:
        if len(text) > MAX_INTEGER_DIGITS or not text[-1].isdigit():
            raise ValueError(f"{text[:20]} is not a usable JSON number")
        return int(text)

    with contextlib.suppress(RecursionError):  # reported as excessive nesting below
        value = json.loads(data, parse_int=parse_integer, parse_constant=parse_integer)
        level = [value]
        for _ in range(MAX_NESTING_DEPTH + 1):
            containers = [item for item in level if isinstance(item, (dict, list))]
            if not containers:
                return value
            level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(f"it is nested more than {MAX_NESTING_DEPTH} levels deep")


def is_number(value: object) -> bool:
    """Return whether `value` is an int or float, not a bool, with a magnitude under 2**31."""
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 2**31


def coerce_to_schema(raw_value: Any, schema: Json) -> Any:
    """Return `raw_value` as the type of `schema`, or None if it cannot be converted.

    Some clients send arrays, numbers and booleans as JSON text. A single value is accepted for an array.
    """
    json_type = schema["type"]
    value = raw_value
    if isinstance(raw_value, str) and json_type != "string":
        with contextlib.suppress(ValueError):  # the string is then checked as it is
            if json_type in ("number", "integer"):
                value = float(raw_value)
            else:
                value = parse_json(raw_value.lower() if json_type == "boolean" else raw_value)
    if json_type == "array":
        items = value if isinstance(value, list) else [raw_value]
        if schema["items"]["type"] == "string":
            items = [f"{item:.10g}" if is_number(item) else item for item in items]
        items = [coerce_to_schema(item, schema["items"]) for item in items]
        return None if None in items else items
    if json_type == "integer":
        return int(value) if is_number(value) and value == int(value) else None
    if json_type == "number":
        return value if is_number(value) else None
    if "enum" in schema:
        return value.lower() if isinstance(value, str) and value.lower() in schema["enum"] else None
    return value if JSON_TYPES.get(type(value)) == json_type else None


def describe_schema_type(schema: Json) -> str:
    if "enum" in schema:
        return f"one of {', '.join(schema['enum'])}"
    if schema["type"] == "array":
        return f"an array of {schema['items']['type']}s"
    article = "an" if schema["type"] in ("object", "integer") else "a"
    return f"{article} {schema['type']}"


def describe_unknown_argument(tool_name: str, name: str, valid_names: Sequence[str]) -> str:
    message = f"Nothing ran: {tool_name} has no argument `{name[:80]}`."
    if not valid_names:
        return message
    return f"{message} Did you mean `{find_close_matches(name, valid_names)[0]}`? It takes: {', '.join(valid_names)}."


def validate_arguments(tool_name: str, raw_arguments: Json) -> Json:
    """Return `raw_arguments` coerced to the tool's schema, or raise ToolError.

    A null counts as an omitted argument, as does an empty string for a parameter of another type.
    """
    schema = build_input_schema(TOOLS[tool_name].handler)
    properties = schema["properties"]
    arguments = {}
    for name, value in raw_arguments.items():
        if name not in properties:
            if name in CLIENT_INJECTED_ARGUMENTS:
                continue
            raise ToolError(describe_unknown_argument(tool_name, name, list(properties)))
        if value is None or (value == "" and properties[name]["type"] != "string"):
            continue
        arguments[name] = coerce_to_schema(value, properties[name])
        if arguments[name] is None:
            expected = describe_schema_type(properties[name])
            raise ToolError(f"Nothing ran: `{name}` must be {expected}, not {truncate_middle(json.dumps(value), 120)}.")
    for name in schema.get("required", ()):
        if name not in arguments:
            expected = describe_schema_type(properties[name])
            raise ToolError(f"Nothing ran: {tool_name} needs `{name}`, which is {expected}.")
    return arguments


# ---------------------------------------- Recordings ----------------------------------------
# A recording is JSON Lines: a header, and then one entry per call. Version 1 requires only `tool`. The keys `scene`,
# `file` and `meanwhile` let a replay verify that it builds the recorded scene.

RECORDING_HEADER = {"format": "blender-mcp-recording", "version": 1}
MAX_RECORDING_LINE_BYTES = 8 * MAX_MESSAGE_BYTES  # JSON escaping can take six bytes for each byte of a script
RECORDING_STATUSES = ("ok", "partial", "failed", "cancelled", "unrepeatable")


class RecordingEntry(NamedTuple):
    line_number: int
    tool: str
    arguments: Json
    status: str
    scene_fingerprints: Sequence[str] | None  # before and after the call
    file: str | None  # the path of the file that was open after the call
    has_external_changes: bool  # the user or another client had edited the scene before the call
    may_have_changed_file: bool  # the entry has no `file`, and its script may open a file or save under a new path


def read_recording_lines(file: IO[AnyStr]) -> Iterator[AnyStr]:
    """Yield each line of `file`. Raise ValueError for a line longer than MAX_RECORDING_LINE_BYTES."""
    while line := file.readline(MAX_RECORDING_LINE_BYTES + 1):
        if len(line) > MAX_RECORDING_LINE_BYTES:
            raise ValueError(f"the next line is over the limit of {MAX_RECORDING_LINE_BYTES} bytes")
        yield line


def validate_recording_header(header: Any) -> None:
    if not isinstance(header, dict) or header.get("format") != RECORDING_HEADER["format"]:
        raise ValueError(f"a recording starts with {to_compact_json(RECORDING_HEADER)}")
    if header.get("version") != RECORDING_HEADER["version"]:
        raise ValueError(f"its format version is {header.get('version')}, and this server reads version 1")


def open_recording(path: str) -> IO[bytes]:
    """Open the recording at `path` for unbuffered appending, or create it. Raise ToolError for any other file."""
    try:
        file = open_for_append(path)
        with open(path, "rb") as reader:
            first_line = next(filter(bytes.strip, read_recording_lines(reader)), None)
            if not first_line:
                file.write(to_compact_json(RECORDING_HEADER).encode() + b"\n")
                return file
            validate_recording_header(parse_json(first_line) if b"{" in first_line[:20] else None)
            reader.seek(-1, os.SEEK_END)
            if reader.read() != b"\n":
                file.write(b"\n")
    except (OSError, ValueError) as error:
        raise ToolError(f"Cannot record to {path}: {error}.") from None
    return file


def record_call(file: IO[bytes], tool_name: str, arguments: Json, response: RpcResponse, is_cancelled: bool) -> None:
    """Append the entry for one call to the recording `file`, in a single write."""
    status = response.outcome.value
    if response.outcome in (Outcome.FAILED, Outcome.EXISTS, Outcome.UNREADABLE):
        status = "cancelled" if is_cancelled else "failed"
    entry: Json = {"tool": tool_name, "status": status, "arguments": arguments}
    entry["reply_bytes"] = len(response.to_text().encode(errors="replace"))
    trace = response.trace
    if trace:
        entry["scene"] = [trace.fingerprint_before, trace.fingerprint_after]
        entry["file"] = trace.filepath
        if trace.has_external_edits:
            entry["meanwhile"] = True
        if trace.script_source:  # so that a replay does not depend on the script's file
            entry["arguments"] = arguments | {"code": trace.script_source}
            del entry["arguments"]["path"]
    try:
        file.write(json.dumps(entry).encode() + b"\n")
    except OSError as error:
        write_log(f"this call was not recorded: {error}")


def parse_recording_entry(line_number: int, entry: Any) -> RecordingEntry:
    """Validate the JSON value `entry`. Raise ValueError, or ToolError for the arguments of a call to be replayed."""
    if not isinstance(entry, dict):
        raise ValueError(f"an entry must be an object, got {quote_value(entry)}")
    tool_name = entry.get("tool")
    if not isinstance(tool_name, str) or tool_name not in TOOLS:
        raise ValueError(f"`tool` must be the name of a tool, got {quote_value(tool_name)}")
    status = entry.get("status", "ok")
    if status not in RECORDING_STATUSES:
        raise ValueError(f"`status` must be one of {', '.join(RECORDING_STATUSES)}, got {quote_value(status)}")
    raw_arguments = entry.get("arguments", {})
    if not isinstance(raw_arguments, dict):
        raise ValueError(f"`arguments` must be an object, got {quote_value(raw_arguments)}")
    fingerprints = entry.get("scene")
    if fingerprints and len(coerce_to_schema(fingerprints, build_type_schema(Sequence[str])) or ()) != 2:
        raise ValueError(f"`scene` must be an array of two strings, got {quote_value(fingerprints)}")
    code = str(raw_arguments.get("code"))
    return RecordingEntry(
        line_number,
        tool_name,
        arguments=validate_arguments(tool_name, raw_arguments) if status in ("ok", "partial") else {},
        status=status,
        scene_fingerprints=fingerprints,
        file=entry.get("file"),
        has_external_changes=bool(entry.get("meanwhile")),
        may_have_changed_file="file" not in entry and bool(re.search("(open|save_as)_mainfile", code)),
    )


def read_recording(path: str) -> list[RecordingEntry]:
    """Return the validated entries of the recording at `path`, which may be several recordings concatenated."""
    entries = []
    line_number = 0
    has_header = False
    try:
        with open(path, encoding="utf-8-sig") as file:
            for line_number, line in enumerate(read_recording_lines(file), 1):
                if not line.strip():
                    continue
                entry = parse_json(line)
                if not has_header or (isinstance(entry, dict) and "format" in entry):
                    validate_recording_header(entry)
                    has_header = True
                else:
                    entries.append(parse_recording_entry(line_number, entry))
        if not has_header:
            validate_recording_header(None)
    except (OSError, ValueError, ToolError) as error:
        cause = f"it is not JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else error
        location = f"{path}, line {line_number}" if line_number else path
        raise ToolError(f"Nothing was replayed. {location}: {cause}") from None
    return entries


# ---------------------------------------- Jobs ----------------------------------------
# Each call is a job with its own thread. Jobs use the connection one at a time, in arrival order. The client gets a
# response within the response timeout: the result, an error if nothing ran, or else the ID of the running job.

MAX_QUEUED_JOBS = 1000
MAX_FINISHED_JOBS = 50  # background jobs whose responses are retained
STATUS_INTERVAL_SECONDS = 0.1
CANCEL_TIMEOUT_SECONDS = 1  # how long a client waits for a cancelled job to finish
SHUTDOWN_TIMEOUT_SECONDS = 1.2  # how long `close` waits for cancelled jobs to finish

StatusCallback = Callable[[Json], None]  # receives a job's status periodically while a client waits
ResponseWaiter = Callable[[StatusCallback], RpcResponse]  # blocks until it can return the response to a call


class Client:
    """The host's state for one client."""

    def __init__(self, client_id: str = "", known_identity: BlenderIdentity | None = None) -> None:
        self.client_id = client_id or os.urandom(8).hex()
        self.known_identity = known_identity  # from the last response that the client received
        self.identity_lock = threading.Lock()  # a transport holds it to submit several calls with one identity

    def set_known_identity(self, identity: BlenderIdentity | None) -> None:
        with self.identity_lock:
            self.known_identity = identity


class CallOptions(NamedTuple):
    """The fields of RpcRequest that are set per call: the shells that share a session's Client differ in them."""

    working_directory: str = ""
    is_traced: bool = False
    recorded_filepath: str | None = None


DEFAULT_CALL_OPTIONS = CallOptions()


class ServiceSettings(NamedTuple):
    response_timeout: float = 45
    read_only: bool = False
    tools: Sequence[str] = ()  # the names of the enabled tools, or empty for all
    offline: bool = False
    asset_directories: Sequence[str] = ()
    quiet: bool = False

    def get_response_timeout(self, requested_timeout: float | None) -> float:
        """Return the seconds after which a call becomes a background job."""
        if self.get_disabled_reason("blender_job"):  # the client could not retrieve a background job's result
            return math.inf
        return requested_timeout or self.response_timeout

    def get_disabled_reason(self, tool_name: str) -> str:
        """Return why the tool is disabled, as a phrase that follows `tool_name`, or "" if it is enabled."""
        spec = TOOLS[tool_name]
        if self.read_only and not spec.is_read_only_safe:
            return "modifies the scene or files, and this server was started with --read-only"
        if self.tools and tool_name not in self.tools:
            return "is not among this server's --tools"
        if spec.required_env_var and (self.offline or not os.environ.get(spec.required_env_var, "").strip()):
            return f"needs {spec.required_env_var} to be set, and no --offline"
        return ""


class JobState(enum.Enum):
    """QUEUED becomes either COMMITTED or WITHDRAWN, so a call that was reported as not run never runs.

    COMMITTED and DETACHED can alternate, and every state can become FINISHED.
    """

    QUEUED = enum.auto()  # in the queue; none of its request has been sent
    WITHDRAWN = enum.auto()  # in the queue until its thread ends; its request will never be sent
    COMMITTED = enum.auto()  # in the queue; it may have had effects
    DETACHED = enum.auto()  # committed, but out of the queue while it works on the host
    FINISHED = enum.auto()


STATES_IN_QUEUE = (JobState.QUEUED, JobState.WITHDRAWN, JobState.COMMITTED)


class JobRecord(NamedTuple):
    state: JobState
    condition: threading.Condition  # on the registry's lock; one per job, so that a change wakes no other job's threads
    is_background: bool = False  # a client has received the job's ID


class JobRegistry:
    """The state of every unfinished or background job, under one lock.

    The queue is the records that have one of STATES_IN_QUEUE, in insertion order. Its head may use the connection.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.records: dict[Job, JobRecord] = {}

    def get_state(self, job: Job) -> JobState:
        with self.lock:
            return self.records[job].state if job in self.records else JobState.FINISHED

    def get_head_job(self) -> Job | None:
        with self.lock:
            return next((job for job, record in self.records.items() if record.state in STATES_IN_QUEUE), None)

    def list_unfinished_jobs(self) -> list[Job]:
        with self.lock:
            return [job for job, record in self.records.items() if record.state is not JobState.FINISHED]

    def list_background_jobs(self) -> list[Job]:
        """Return the running and the retained background jobs, in arrival order."""
        with self.lock:
            jobs = [job for job, record in self.records.items() if record.is_background]
        return sorted(jobs, key=lambda job: job.start_time)

    def get_blocking_job(self) -> Job | None:
        """Return the background job that occupies the connection, if any. One with progress only polls Blender."""
        with self.lock:
            job = self.get_head_job()
            return job if job and self.records[job].is_background and not job.progress else None

    def add_job(self, job: Job) -> None:
        """Append `job` to the queue. Raise ToolError if the queue is blocked or full."""
        with self.lock:
            blocking_job = self.get_blocking_job()
            if blocking_job:
                raise ToolError(blocking_job.get_busy_message())
            if len(self.list_unfinished_jobs()) > MAX_QUEUED_JOBS:
                raise ToolError(f"Nothing ran: {MAX_QUEUED_JOBS:,} calls are already queued.")
            self.records[job] = JobRecord(JobState.QUEUED, threading.Condition(self.lock))

    def set_state(self, job: Job, state: JobState) -> None:
        """Move `job` to the end of the order, with a new `state`, and wake the threads that this can unblock."""
        with self.lock:
            record = self.records.pop(job)
            self.records[job] = record._replace(state=state)
            record.condition.notify_all()
            head_job = self.get_head_job()
            if head_job:
                self.records[head_job].condition.notify_all()

    def acquire_connection(self, job: Job, is_cancelled: Callable[[], bool]) -> bool:
        """Block until `job` is the head of the queue. Return False if the polled `is_cancelled` ends the wait."""
        with self.lock:
            if self.get_state(job) is JobState.DETACHED:
                self.set_state(job, JobState.COMMITTED)
            condition = self.records[job].condition
            while not condition.wait_for(lambda: self.get_head_job() is job, CANCEL_POLL_SECONDS):
                if is_cancelled():
                    return False
            return True

    def commit_job(self, job: Job) -> None:
        """Prevent the withdrawal of `job`. Raise ToolError if it was cancelled or withdrawn first."""
        with self.lock:
            if self.get_state(job) in (JobState.QUEUED, JobState.WITHDRAWN):
                if job.cancel_event.is_set():  # as it always is for a withdrawn job
                    raise ToolError(CANCELLED_BEFORE_START)
                self.records[job] = self.records[job]._replace(state=JobState.COMMITTED)

    def detach_job(self, job: Job) -> None:
        """Take `job` out of the queue, if it is committed."""
        with self.lock:
            if self.get_state(job) is JobState.COMMITTED:
                self.set_state(job, JobState.DETACHED)

    def finish_job(self, job: Job, response: RpcResponse) -> None:
        """Publish the `response` of `job`. Only the latest background jobs remain in the registry."""
        with self.lock:
            job.set_response(response)
            self.set_state(job, JobState.FINISHED)
            if not self.records[job].is_background:
                del self.records[job]
                return
            finished_jobs = [other for other, record in self.records.items() if record.state is JobState.FINISHED]
            for expired_job in finished_jobs[:-MAX_FINISHED_JOBS]:
                del self.records[expired_job]

    def wait_until_finished(self, job: Job, timeout: float) -> bool:
        """Return whether `job` finishes within `timeout` seconds."""
        with self.lock:
            if job not in self.records:
                return True
            return self.records[job].condition.wait_for(lambda: self.get_state(job) is JobState.FINISHED, timeout)

    def withdraw_or_background_job(self, job: Job) -> JobState:
        """End a client's wait: withdraw `job` if it is uncommitted, else make it a background job. Return its state."""
        with self.lock:
            state = self.get_state(job)
            if state is JobState.QUEUED:
                job.cancel_event.set()
                self.records[job] = self.records[job]._replace(state=JobState.WITHDRAWN)
            elif state in (JobState.COMMITTED, JobState.DETACHED):
                self.records[job] = self.records[job]._replace(is_background=True)
            return self.get_state(job)


class Job:
    """One tool call. It is the `call` argument of a tool that runs on the host."""

    def __init__(
        self,
        scheduler: JobScheduler,
        client: Client,
        tool_name: str,
        arguments: Json,
        cancel_event: threading.Event,
        response_timeout: float,
        options: CallOptions,
    ) -> None:
        self.scheduler = scheduler
        self.settings = scheduler.settings
        self.client = client
        self.tool_name = tool_name
        self.arguments = arguments
        self.cancel_event = cancel_event
        self.options = options
        self.id = f"{tool_name.removeprefix('blender_')}-{os.urandom(3).hex()}"
        self.start_time = time.monotonic()
        self.response_deadline = self.start_time + response_timeout
        # Copied now, because the client sent this call without knowledge of any later response.
        self.known_identity = client.known_identity
        self.progress: Json = {}
        self.blender_responses: list[RpcResponse] = []  # the first and the latest
        self.external_changes: Json = {}
        self.recorded_call = tool_name, arguments
        self.response: RpcResponse | None = None
        self.on_status: StatusCallback = lambda status: None

    def commit(self) -> None:
        self.scheduler.registry.commit_job(self)

    def send_request(self, operation_name: str, arguments: Json, is_cancellable: bool = True) -> RpcResponse:
        """Wait for the connection, and run one operation in Blender. The job remains the head of the queue."""
        pending_request = PendingRequest(self.cancel_event if is_cancellable else threading.Event(), self.commit)
        if not self.scheduler.registry.acquire_connection(self, pending_request.is_cancelled):
            return RpcResponse.from_error(CANCELLED_BEFORE_START)
        request = RpcRequest(
            operation_name,
            arguments,
            self.client.client_id,
            self.known_identity,
            self.options.is_traced or self.scheduler.recording is not None,
            self.options.working_directory,
            self.options.recorded_filepath,
        )
        response = self.scheduler.connection.run_request(pending_request, request)
        if response.pushed_undo_step and pending_request.is_cancelled() and not arguments.get("keep_partial"):
            return self.undo_cancelled_request()
        return response

    def undo_cancelled_request(self) -> RpcResponse:
        """Undo a request that completed because the cancellation came too late, or Blender could not detect it."""
        undo_response = self.send_request(blender_undo.__name__, {}, is_cancellable=False)
        detail = undo_response.error or "It had already completed, and was undone."
        outcome = Outcome.UNREPEATABLE if undo_response.error else Outcome.FAILED
        return undo_response._replace(result=ToolResult({}), error=f"The call was cancelled. {detail}", outcome=outcome)

    def call_in_blender(
        self,
        handler: Callable[Concatenate[CallContext, Arguments], ToolResult],
        /,
        *_: Arguments.args,
        **arguments: Arguments.kwargs,
    ) -> ToolResult:
        """Run the operation `handler` in Blender, and leave the queue. Return its result, or raise ToolError.

        A read-only operation that follows another, such as a poll, runs even if the job is cancelled.
        """
        is_cancellable = not self.blender_responses or OPERATIONS[handler.__name__].is_mutating
        try:
            response = self.send_request(handler.__name__, arguments, is_cancellable)
        finally:
            self.scheduler.registry.detach_job(self)
        self.blender_responses[1:] = [response]
        fields = dict(response.result.fields)
        self.external_changes |= fields.pop("meanwhile", {})
        if response.error:
            raise ToolError(response.error, response.outcome)
        return response.result._replace(fields=fields)

    def release_queue_slot(self) -> None:
        """Commit the job and leave the queue, so that other calls can run during slow work on the host."""
        self.commit()
        self.scheduler.registry.detach_job(self)

    def raise_if_cancelled(self) -> None:
        if self.cancel_event.is_set():
            raise ToolError("The call was cancelled. The scene is unchanged.")

    def set_progress(self, progress: Json) -> None:
        self.progress = progress

    def set_recorded_call(self, tool_name: str, arguments: Json) -> None:
        """Make --record write a call of `tool_name` with `arguments` instead of this job's call."""
        self.recorded_call = tool_name, arguments

    def set_response(self, response: RpcResponse) -> None:
        """Store `response`, and release the arguments: they can be large, and a background job is retained."""
        self.response = response
        self.arguments = {}
        self.recorded_call = self.tool_name, {}

    def run_tool(self) -> RpcResponse:
        """Run a tool whose target is BLENDER or HOST."""
        spec = TOOLS[self.tool_name]
        if spec.target is ExecutionTarget.BLENDER:
            return self.send_request(self.tool_name, self.arguments)
        try:
            result = spec.handler(self, **self.arguments)
            response = RpcResponse(result._replace(fields=result.fields | omit_empty(meanwhile=self.external_changes)))
        except ToolError as error:
            response = RpcResponse.from_error(error)
        if not self.blender_responses:
            return response
        return response._replace(
            known_identity=self.blender_responses[-1].known_identity, trace=self.blender_responses[0].trace
        )

    def run_immediate_tool(self, on_status: StatusCallback) -> RpcResponse:
        """Run a HOST_IMMEDIATE tool. Its handler returns a whole response, which may be that of another job."""
        self.on_status = on_status
        try:
            response: RpcResponse = TOOLS[self.tool_name].handler(self, **self.arguments)
        except ToolError as error:
            response = RpcResponse.from_error(error)
        self.scheduler.log_call(self.tool_name, "done", self.get_elapsed_seconds())
        return response

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def classify_response(self, response: RpcResponse) -> str:
        """Return the `status` of this job once it has finished with `response`."""
        if not response.error:
            return "done"
        return "cancelled" if self.cancel_event.is_set() else "failed"

    def get_status(self) -> Json:
        if self.response:
            return {"job": self.id, "status": self.classify_response(self.response)}
        seconds = round(self.get_elapsed_seconds(), 1)
        timeout_schema = build_input_schema(TOOLS[self.tool_name].handler)["properties"].get("timeout", {})
        timeout = self.arguments.get("timeout", timeout_schema.get("default", math.inf))
        if self.cancel_event.is_set() or seconds > timeout + 1:
            note = "The stop is pending: Blender is inside one long operation, and stops when that returns."
            return {"job": self.id, "status": "stopping", "seconds": seconds, "note": note}
        return {"job": self.id, "status": "running", "seconds": seconds, **self.progress, "next": "blender_job"}

    def get_busy_message(self) -> str:
        """Return the error for a call that is refused because this job occupies the connection."""
        first_text_argument = next((value for value in self.arguments.values() if isinstance(value, str)), "")
        excerpt = truncate_middle(first_text_argument.strip(), 160)
        return (
            f"Nothing ran: Blender is busy with job {self.id} ({self.tool_name}, {self.get_status()['status']}) "
            f"{excerpt!r}. Wait for it or cancel it with blender_job."
        )


class ToolService:
    """The interface for running tool calls, either in this process or in a session's process."""

    settings = ServiceSettings()

    def list_tool_names(self) -> list[str]:
        """Return the names of the enabled tools, in listing order."""
        return [name for name in sorted(TOOLS, key=TOOLS.__getitem__) if not self.settings.get_disabled_reason(name)]

    def submit_call(
        self,
        client: Client,
        tool_name: str,
        arguments: Json,
        cancel_event: threading.Event,
        response_timeout: float | None = None,
        options: CallOptions = DEFAULT_CALL_OPTIONS,
    ) -> ResponseWaiter:
        """Queue a call before returning, which preserves arrival order. Return a function that awaits its response."""
        raise NotImplementedError

    def call_and_wait(
        self,
        client: Client,
        tool_name: str,
        arguments: Json,
        on_status: StatusCallback = lambda status: None,
        options: CallOptions = DEFAULT_CALL_OPTIONS,
    ) -> RpcResponse:
        """Run one call with no response timeout."""
        return self.submit_call(client, tool_name, arguments, threading.Event(), math.inf, options)(on_status)

    def close(self, grace_seconds: float = 0) -> str:
        """Shut down the service. Return the path of the recovery copy that Blender wrote as it exited, or ""."""
        return ""


class JobScheduler(ToolService):
    """Runs tool calls as jobs on one `connection`, and appends them to the `recording` file, if there is one."""

    def __init__(
        self, connection: BlenderConnection, settings: ServiceSettings, recording: IO[bytes] | None = None
    ) -> None:
        self.connection = connection
        self.settings = settings
        self.recording = recording
        self.registry = JobRegistry()

    def log_call(self, tool_name: str, status: str, seconds: float) -> None:
        if not self.settings.quiet:
            write_log(f"{tool_name} {status} in {1000 * seconds:.1f} ms")

    def has_unfinished_jobs(self) -> bool:
        return bool(self.registry.list_unfinished_jobs())

    def submit_call(
        self,
        client: Client,
        tool_name: str,
        arguments: Json,
        cancel_event: threading.Event,
        response_timeout: float | None = None,
        options: CallOptions = DEFAULT_CALL_OPTIONS,
    ) -> ResponseWaiter:
        try:
            disabled_reason = self.settings.get_disabled_reason(tool_name)
            if disabled_reason:
                raise ToolError(f"Nothing ran: {tool_name} {disabled_reason}.")
            timeout = self.settings.get_response_timeout(response_timeout)
            job = Job(self, client, tool_name, validate_arguments(tool_name, arguments), cancel_event, timeout, options)
            if TOOLS[tool_name].target is ExecutionTarget.HOST_IMMEDIATE:
                return job.run_immediate_tool
            self.registry.add_job(job)
        except ToolError as error:
            refusal = RpcResponse.from_error(error)
            self.log_call(tool_name, "refused", 0)
            return lambda on_status: refusal
        threading.Thread(target=self.run_job, args=(job,), daemon=True).start()
        return functools.partial(self.wait_for_response, job, job)

    def run_job(self, job: Job) -> None:
        try:
            response = job.run_tool()
        except Exception as error:
            response = RpcResponse.from_error(f"The server failed ({error!r}). Check with blender_state.")
        if self.recording:
            record_call(self.recording, *job.recorded_call, response, job.cancel_event.is_set())
        self.log_call(job.tool_name, job.classify_response(response), job.get_elapsed_seconds())
        self.registry.finish_job(job, response)

    def wait_for_response(self, job: Job, waiting_call: Job, on_status: StatusCallback) -> RpcResponse:
        """Return the response of `job`, or its status at the deadline of `waiting_call`.

        `waiting_call` is `job` itself or a call of blender_job. Cancelling either shortens the wait. A `job` that is
        still uncommitted when the wait ends is withdrawn.
        """
        deadline = waiting_call.response_deadline
        while not self.registry.wait_until_finished(job, min(STATUS_INTERVAL_SECONDS, deadline - time.monotonic())):
            is_blocked = self.registry.get_state(job) is JobState.QUEUED and self.registry.get_blocking_job()
            if is_blocked or time.monotonic() >= deadline:
                break
            if waiting_call.cancel_event.is_set() or job.cancel_event.is_set():
                deadline = min(deadline, time.monotonic() + CANCEL_TIMEOUT_SECONDS)
            on_status(job.get_status())
        if self.registry.withdraw_or_background_job(job) is JobState.WITHDRAWN:
            blocking_job = self.registry.get_blocking_job()
            cause = blocking_job.get_busy_message() if blocking_job else self.connection.timeout_message
            return RpcResponse.from_error(cause)
        if not job.response:
            return RpcResponse(ToolResult(job.get_status()), pending_job_id=job.id)
        if job.response.known_identity and not waiting_call.cancel_event.is_set():  # a cancelled call gets no response
            waiting_call.client.set_known_identity(job.response.known_identity)
        return job.response

    def wait_for_jobs(self, jobs: Iterable[Job], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for job in jobs:
            self.registry.wait_until_finished(job, deadline - time.monotonic())

    def close(self, grace_seconds: float = 0) -> str:
        """Give foreground jobs `grace_seconds` to finish, cancel all remaining jobs, and close the connection.

        Return the path of the recovery copy that Blender wrote as it exited, or "".
        """
        foreground_jobs = set(self.registry.list_unfinished_jobs()) - set(self.registry.list_background_jobs())
        self.wait_for_jobs(foreground_jobs, grace_seconds)
        remaining_jobs = self.registry.list_unfinished_jobs()
        for job in remaining_jobs:
            job.cancel_event.set()
        self.wait_for_jobs(remaining_jobs, SHUTDOWN_TIMEOUT_SECONDS)
        return self.connection.close()


# ---------------------------------------- Job and render tools ----------------------------------------

RENDER_POLL_SECONDS = 0.05


@tool(6, "Wait for or cancel a job", target=ExecutionTarget.HOST_IMMEDIATE, is_mutating=True)
def blender_job(call: Job, *, job: Annotated[str, "Omit to list the jobs"] = "", cancel: bool = False) -> RpcResponse:
    """A call that returns status "running" continues as a job: never send it again. This waits for the job and
    returns that call's own result, or its progress. A cancelled script is rolled back."""
    jobs_by_id = {listed_job.id: listed_job for listed_job in call.scheduler.registry.list_background_jobs()}
    if not job and not cancel:
        return RpcResponse(ToolResult({"jobs": [listed_job.get_status() for listed_job in jobs_by_id.values()]}))
    if job not in jobs_by_id:
        raise ToolError(f"There is no job {quote_value(job)}. The jobs are: {', '.join(jobs_by_id) or 'none'}.")
    target_job = jobs_by_id[job]
    if cancel and not target_job.response:
        target_job.cancel_event.set()
    return call.scheduler.wait_for_response(target_job, call, call.on_status)


@tool(8, "Render to files", target=ExecutionTarget.HOST, is_mutating=True)
def blender_render(
    call: Job,
    *,
    path: Annotated[str, "A .png, .jpg, .exr or .mp4 file; #### is the frame. Default: the scene's output"] = "",
    frames: FrameRanges = (),
    camera: Annotated[str, "Default: the scene's"] = "",
    percent: Annotated[int, "Of the scene's resolution"] = 0,
    samples: int = 0,
    overwrite: bool = False,
) -> ToolResult:
    """A final render with the scene's engine and settings, to files, with a small preview. To just see the scene use
    blender_look. It runs in a worker Blender, so other calls can run and no setting changes. A long one becomes a job.
    """
    start_result = call.call_in_blender(
        start_render, path=path, frames=frames, camera=camera, percent=percent, samples=samples, overwrite=overwrite
    )
    render_id = start_result.fields["render"]
    while True:  # the job is out of the queue between polls
        call.cancel_event.wait(RENDER_POLL_SECONDS)
        result = call.call_in_blender(poll_render, render=render_id, cancel=call.cancel_event.is_set())
        if "progress" not in result.fields:
            return result
        call.set_progress(result.fields["progress"])


# ======================================== Network services (audit) ========================================
# Every request to the internet, and the tools that make them: `blender_assets` and `blender_import` for Poly Haven,
# and `blender_generate` for fal.ai.

# ---------------------------------------- HTTP requests and downloads ----------------------------------------
# Every request goes through `open_url`, which always verifies certificates. A download gets its final name only once
# its size and checksum are verified, and a file name from a service cannot escape its target directory.

ASSETS_DIRECTORY = os.path.join(DATA_DIRECTORY, "assets")
MAX_ASSET_CACHE_BYTES = 4 * 2**30
MAX_DOWNLOAD_BYTES = 2**30
NETWORK_TIMEOUT_SECONDS = 30


class WebServiceError(ToolError):
    """`status` is the HTTP status code, 0 if the request was not delivered, or None if it may have been."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(f"{message} The scene is unchanged.")
        self.status = status


@functools.cache
def get_url_opener() -> urllib.request.OpenerDirector:
    import ssl
    import urllib.request

    context = ssl.create_default_context()
    # Some Python builds on macOS load neither of these CA bundles by default.
    for ca_bundle_path in (os.environ.get("SSL_CERT_FILE", ""), "/etc/ssl/cert.pem"):
        if os.path.isfile(ca_bundle_path):
            context.load_verify_locations(ca_bundle_path)
    return urllib.request.build_opener(urllib.request.HTTPSHandler(context=context))


@contextlib.contextmanager
def open_url(
    url: str, method: str = "GET", body: object = None, api_key: str = ""
) -> Iterator[http.client.HTTPResponse]:
    """Send a request with the JSON `body`, and yield the response. `api_key` is not sent on after a redirect.

    `url` must use HTTPS, except on the loopback interface. Every failure is raised as a WebServiceError, including an
    OSError from within the `with` block.
    """
    import http.client
    import ssl
    import urllib.error
    import urllib.parse
    import urllib.request

    url_parts = urllib.parse.urlsplit(url)
    host = url_parts.netloc
    is_loopback_http = url_parts.scheme == "http" and url_parts.hostname in ("127.0.0.1", "localhost")
    if url_parts.scheme != "https" and not is_loopback_http:
        raise WebServiceError(f"{quote_value(url, 100)} is not an HTTPS URL, so it was not requested.", 0)
    headers = {"User-Agent": f"blender_mcp_server/{VERSION}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, headers, method=method)
    if api_key:
        request.add_unredirected_header("Authorization", f"Key {api_key}")
    try:
        with get_url_opener().open(request, timeout=NETWORK_TIMEOUT_SECONDS) as response:
            yield response
    except urllib.error.HTTPError as error:
        detail = " ".join(error.read(300).decode(errors="replace").split())
        if error.code == 429:
            detail = f"too many requests, so retry in {error.headers.get('Retry-After', 'a few')} seconds"
        if api_key:
            detail = detail.replace(api_key, "***")
        raise WebServiceError(f"{host} returned HTTP {error.code}: {detail}.", error.code) from None
    except urllib.error.URLError as error:
        if isinstance(error.reason, ssl.SSLCertVerificationError):
            raise WebServiceError(
                f"The certificate of {host} failed verification ({error.reason.verify_message}). "
                "Behind a corporate proxy, set SSL_CERT_FILE to its root certificate.",
                0,
            ) from None
        raise WebServiceError(f"Could not reach {host}: {error.reason}.", 0) from None
    except (OSError, http.client.HTTPException) as error:
        raise WebServiceError(f"The transfer from {host} was interrupted: {error}.", None) from None


def fetch_json(url: str, method: str = "GET", body: object = None, api_key: str = "") -> Json:
    """Send a request as `open_url` does, and return the JSON object in the response."""
    with open_url(url, method, body, api_key) as response:
        data = response.read(4 * MAX_MESSAGE_BYTES)
    with contextlib.suppress(ValueError):  # invalid JSON is reported below
        value = parse_json(data)
        if isinstance(value, dict):
            return value
    raise WebServiceError(f"The response from {url.split('/')[2]} is not a JSON object.", None)


@contextlib.contextmanager
def translate_format_errors(service_name: str) -> Iterator[None]:
    """Raise a WebServiceError in place of the exceptions that a response with an unexpected structure causes."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise WebServiceError(f"The response from {service_name} has an unexpected format ({error!r}).", None) from None


def join_safe_path(directory: str, relative_path: str) -> str:
    """Join the untrusted `relative_path` to `directory`. Raise WebServiceError if it could escape `directory`."""
    components = re.split(r"[/\\]", relative_path)
    if any(name in ("", ".", "..") or ":" in name or not name.isprintable() for name in components):
        raise WebServiceError(
            f"The service's file name {quote_value(relative_path)} could resolve outside the download directory.", None
        )
    return os.path.join(directory, *components)


class DownloadSpec(NamedTuple):
    url: str
    path: str
    size: int | None = None  # the expected size in bytes, if the service declares it
    md5: str = ""  # the expected checksum, if the service declares it

    def is_cached(self) -> bool:
        return os.path.isfile(self.path) and self.size in (None, os.path.getsize(self.path))


def stream_to_file(download: DownloadSpec) -> Iterator[int]:
    """Download one file, and yield the size of each chunk. `download.path` is written only if verification passes."""
    import hashlib

    checksum = hashlib.md5(usedforsecurity=False)
    name = os.path.basename(download.path)
    max_bytes = download.size or MAX_DOWNLOAD_BYTES
    # `open_atomic` is outermost, so that `open_url` does not report a failure to create or rename as a transfer error.
    with open_atomic(download.path) as file, open_url(download.url) as response:
        while chunk := response.read1(2**18):
            if file.tell() + len(chunk) > max_bytes:
                limit_name = "declared size" if download.size else "download limit"
                raise WebServiceError(f"{name} is larger than the {limit_name} of {max_bytes:,} bytes.", None)
            file.write(chunk)
            checksum.update(chunk)
            yield len(chunk)
        if response.length or download.size not in (None, file.tell()):  # `length` counts the undelivered bytes
            raise WebServiceError(
                f"{name} is corrupt: its size of {file.tell():,} bytes differs from the declared one.", None
            )
        if download.md5.lower() not in ("", checksum.hexdigest()):
            raise WebServiceError(f"{name} is corrupt: its MD5 checksum differs from the declared one.", None)


def download_files(job: Job, downloads: Sequence[DownloadSpec]) -> None:
    """Fetch the `downloads` that are not cached, and report the progress to `job`."""
    pending_downloads = [download for download in downloads if not download.is_cached()]
    total_bytes = sum(download.size or 0 for download in pending_downloads)
    if total_bytes > MAX_DOWNLOAD_BYTES:
        raise WebServiceError(
            f"The download is {total_bytes / 2**20:.0f} MiB, over the limit of {MAX_DOWNLOAD_BYTES // 2**20} MiB.", None
        )
    downloaded_bytes = 0
    for download in pending_downloads:
        for chunk_size in stream_to_file(download):
            job.raise_if_cancelled()
            downloaded_bytes += chunk_size
            percent = round(100 * downloaded_bytes / total_bytes) if total_bytes else None
            job.set_progress(omit_empty(downloaded=downloaded_bytes, percent=percent))


def evict_cache_entries(cache_directory: str, current_entry: str) -> None:
    """Delete the least recently used directories in `cache_directory` beyond MAX_ASSET_CACHE_BYTES."""
    os.utime(current_entry)
    entries = sorted(glob.glob(os.path.join(glob.escape(cache_directory), "*")), key=os.path.getmtime, reverse=True)
    evict_paths(entries, math.inf, MAX_ASSET_CACHE_BYTES, [current_entry])


# ---------------------------------------- Poly Haven and the asset tools ----------------------------------------
# Poly Haven is contacted only by a call that names it. Importing a cached asset needs no network access.

POLYHAVEN_CACHE_DIRECTORY = os.path.join(ASSETS_DIRECTORY, "polyhaven")
POLYHAVEN_ASSET_TYPES = ("hdri", "texture", "model")  # indexed by the `type` in an asset's metadata
# The role of a texture map, by its key in an asset's file tree. Of two keys with one role, the first is preferred.
POLYHAVEN_MAP_ROLES = {
    "Diffuse": "color",
    "col_1": "color",
    "Rough": "roughness",
    "Metal": "metallic",
    "nor_gl": "normal",
    "nor_dx": "normal_directx",
    "Displacement": "height",
}


def get_dimensions_in_meters(metadata: Json) -> list[float]:
    """Return the dimensions in a Poly Haven asset's `metadata`, which stores millimeters."""
    return [side / 1000 for side in metadata.get("dimensions") or ()]


class PolyHavenClient:
    """Poly Haven's API and its disk cache, for one `job`. A `slug` is Poly Haven's ID of an asset."""

    def __init__(self, job: Job) -> None:
        if job.settings.offline:
            raise ToolError("Nothing ran: this server was started with --offline, so only local assets are available.")
        self.job = job
        self.base_url = (os.environ.get("BLENDER_MCP_POLYHAVEN") or "https://api.polyhaven.com").rstrip("/")

    def get_cache_directory(self, slug: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,50}", slug):
            raise ToolError(f"Nothing ran: {quote_value(slug)} is not a Poly Haven ID. blender_assets returns IDs.")
        return os.path.join(POLYHAVEN_CACHE_DIRECTORY, slug)

    def fetch_metadata(self, slug: str, endpoint: Literal["info", "files"]) -> Json:
        """Return an asset's description ("info") or file tree ("files"), from the cache if possible."""
        cache_path = os.path.join(self.get_cache_directory(slug), endpoint + ".json")
        cached_metadata: Json | None = read_json_file(cache_path)
        if cached_metadata:
            return cached_metadata
        try:
            metadata = fetch_json(f"{self.base_url}/{endpoint}/{slug}")
        except WebServiceError as error:
            if error.status == 404:
                raise WebServiceError(f"Poly Haven has no asset {slug!r} (IDs are case-sensitive).", 404) from None
            raise
        write_json_file(cache_path, metadata)
        return metadata

    def search_assets(self, query: str, asset_type: str | None, limit: int) -> list[str]:
        """Return at most `limit` slugs, best match first."""
        from urllib.parse import urlencode

        type_filter = {"type": f"{asset_type}s" if asset_type else "all"}
        if query:
            try:
                response = fetch_json(f"{self.base_url}/search?{urlencode({'q': query, 'limit': limit} | type_filter)}")
                return [result["slug"] for result in response["results"][:limit]]
            except WebServiceError as error:
                if (error.status or 0) < 500:  # after a server error in the search, filter the full list instead
                    raise
        metadata_by_slug = fetch_json(f"{self.base_url}/assets?{urlencode(type_filter)}")
        matching_slugs = []
        for slug, metadata in metadata_by_slug.items():
            search_text = " ".join([slug, metadata["name"], *metadata.get("tags", ())]).lower()
            if all(word in search_text for word in query.split()):
                matching_slugs.append(slug)
        return sorted(matching_slugs, key=lambda slug: -metadata_by_slug[slug].get("download_count", 0))[:limit]

    def fetch_search_result(self, slug: str) -> tuple[Json, list[str]]:
        """Return an asset's entry for the `assets` field, and its tile for `create_thumbnail_sheet`."""
        self.job.raise_if_cancelled()
        metadata = self.fetch_metadata(slug, "info")
        thumbnail_path = os.path.join(self.get_cache_directory(slug), "thumbnail.png")
        with contextlib.suppress(WebServiceError):  # the tile of a missing thumbnail is blank
            download_files(self.job, [DownloadSpec(metadata.get("thumbnail_url", ""), thumbnail_path)])
        entry = omit_empty(
            id=f"polyhaven:{slug}",
            name=metadata["name"],
            kind=POLYHAVEN_ASSET_TYPES[metadata["type"]],
            size=[round(side, 3) for side in get_dimensions_in_meters(metadata)],
        )
        return entry, [slug, thumbnail_path, ""]

    def download_variant(self, slug: str, variants: Json, resolution: str, formats: Sequence[str]) -> str:
        """Download one file and the files that it includes, and return its path.

        `variants` is a branch of the file tree, by resolution and format. The first available of `formats` is used.
        """
        if resolution not in variants:
            resolutions = ", ".join(sorted(variants, key=lambda name: (len(name), name)))
            raise WebServiceError(f"{slug} has no `resolution` {quote_value(resolution)}, only {resolutions}.", None)
        main_record = [variants[resolution][name] for name in formats if name in variants[resolution]][0]
        main_name = main_record["url"].partition("?")[0].rpartition("/")[2]
        directory = os.path.join(self.get_cache_directory(slug), resolution)
        downloads = [
            DownloadSpec(record["url"], join_safe_path(directory, name), record["size"], record["md5"])
            for name, record in {main_name: main_record, **main_record.get("include", {})}.items()
        ]
        download_files(self.job, downloads)
        return join_safe_path(directory, main_name)

    def iterate_import_candidates(self, slug: str, resolution: str) -> Iterator[Asset]:
        """Yield the importable formats of an asset in order of preference. Each is downloaded on demand."""
        metadata = self.fetch_metadata(slug, "info")
        file_tree = self.fetch_metadata(slug, "files")
        asset_type = POLYHAVEN_ASSET_TYPES[metadata["type"]]

        def download_file(key: str, *formats: str) -> str:
            return self.download_variant(slug, file_tree[key], resolution, formats)

        if asset_type == "hdri":
            yield Asset(slug, asset_type, download_file("hdri", "hdr", "exr"))
        elif asset_type == "texture":
            keys_by_role = {role: key for key, role in reversed(POLYHAVEN_MAP_ROLES.items()) if key in file_tree}
            if "normal" in keys_by_role:
                keys_by_role.pop("normal_directx", None)
            map_paths = {
                role: download_file(keys_by_role[role], "jpg", "png", "exr")
                for role in TEXTURE_MAP_PATTERNS
                if role in keys_by_role
            }
            tile_size = get_dimensions_in_meters(metadata)
            yield Asset(slug, asset_type, map_paths["color"], texture_maps=map_paths, tile_size=tile_size)
        else:
            if "blend" in file_tree:
                datablock_path = f"collections/{slug}_LOD0|collections/{slug}"
                yield Asset(slug, asset_type, download_file("blend", "blend"), datablock_path)
            if "gltf" in file_tree:
                yield Asset(slug, asset_type, download_file("gltf", "gltf"))

    def format_attribution(self, slug: str) -> str:
        metadata = self.fetch_metadata(slug, "info")
        authors = ", ".join(metadata.get("authors", ()))
        return f"{metadata['name']} by {authors}, from Poly Haven (CC0): https://polyhaven.com/a/{slug}"


@tool(12, "Find assets", target=ExecutionTarget.HOST, is_open_world=True)
def blender_assets(
    job: Job,
    *,
    query: str = "",
    kind: Optional[Literal["hdri", "texture", "model"]] = None,
    source: Annotated[Literal["local", "polyhaven"], "polyhaven uses the internet"] = "local",
    limit: int = 9,
) -> ToolResult:
    """Search for HDRIs, textures and models in Blender's bundled and the user's libraries, or on Poly Haven (free).
    Returns IDs for blender_import, real sizes in meters, and one thumbnail sheet."""
    query = " ".join(query.lower().encode(errors="replace").decode().split())
    check_range("limit", limit, 1, 36)
    check_range("query", len(query), 0, 100, "characters")
    if source == "local":
        directories = job.settings.asset_directories
        return job.call_in_blender(
            search_local_assets, query=query, asset_type=kind, limit=limit, extra_directories=directories
        )
    from concurrent.futures import ThreadPoolExecutor

    poly_haven = PolyHavenClient(job)
    job.release_queue_slot()
    with translate_format_errors("Poly Haven"), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(poly_haven.fetch_search_result, poly_haven.search_assets(query, kind, limit)))
    fields = {"assets": [entry for entry, _ in results], "credit": "From Poly Haven (polyhaven.com), CC0"}
    if not results:
        return ToolResult(fields)
    return ToolResult(fields, job.call_in_blender(create_thumbnail_sheet, tiles=[tile for _, tile in results]).image)


LocationArgument = Annotated[Sequence[float], "[x, y, z] of a model's bottom center"]


@tool(13, "Import an asset or file", target=ExecutionTarget.HOST, is_mutating=True, is_open_world=True)
def blender_import(
    job: Job,
    *,
    source: Annotated[str, "An ID from blender_assets, or a glTF, OBJ, STL, PLY, FBX, USD, .blend, HDRI or image file"],
    onto: Annotated[Sequence[str], "Objects that get a texture"] = (),
    location: LocationArgument = (),
    size: Annotated[float, "A model's longest side, or a texture's tile. Default: its real size"] = 0,
    resolution: Annotated[str, "For Poly Haven"] = "1k",
) -> ToolResult:
    """Import a model (returns its bounds), an HDRI as the new world, or a texture at its real-world scale, with or
    without UVs. It is one undo step, and images are packed."""

    def import_in_blender(asset: str | Asset) -> ToolResult:
        directories = job.settings.asset_directories
        return job.call_in_blender(
            import_asset, source=asset, extra_directories=directories, onto=onto, location=location, size=size
        )

    if not source.startswith("polyhaven:"):
        return import_in_blender(source)
    slug = source.removeprefix("polyhaven:")
    poly_haven = PolyHavenClient(job)
    job.release_queue_slot()
    last_error = ToolError(f"Nothing was imported: Poly Haven offers {slug} in no supported format.")
    with translate_format_errors("Poly Haven"):
        for candidate in poly_haven.iterate_import_candidates(slug, resolution.lower()):
            evict_cache_entries(POLYHAVEN_CACHE_DIRECTORY, poly_haven.get_cache_directory(slug))
            job.raise_if_cancelled()
            try:
                result = import_in_blender(candidate)
            except ToolError as error:
                if error.outcome is not Outcome.UNREADABLE:
                    raise
                last_error = error
            else:
                return result._replace(fields=result.fields | {"credit": poly_haven.format_attribution(slug)})
    raise last_error


# ---------------------------------------- Model generation on fal.ai ----------------------------------------
# A submission costs money, so it is sent at most once. `request.json` is created empty before the submission and filled
# with the response afterwards, and an identical call resumes from it. FAL_KEY is sent to the queue's host only.

GENERATED_ASSETS_DIRECTORY = os.path.join(ASSETS_DIRECTORY, "generated")
DEFAULT_TEXT_MODEL = "fal-ai/hunyuan-3d/v3.1/pro/text-to-3d"
DEFAULT_IMAGE_MODEL = "fal-ai/trellis-2"
# The input field for an image, by the first of these substrings in the model ID. A plural field takes a list.
IMAGE_FIELD_BY_MODEL = {
    "hunyuan": "input_image_url",
    "rodin/v2.5": "image_urls",
    "rodin": "input_image_urls",
    "": "image_url",
}
IMAGE_MAGIC_BYTES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"RIFF": "webp"}
GENERATION_TTL_SECONDS = 24 * 3600
MAX_STATUS_POLL_FAILURES = 5


def encode_image_data_url(path: str) -> str:
    """Return the image file `path` as a data URL. Its signature is checked, so that no other file can be uploaded."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_MESSAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ToolError(f"Nothing was submitted: `image` {quote_value(path, 200)} cannot be read ({error}).") from None
    image_format = next((name for signature, name in IMAGE_MAGIC_BYTES.items() if data.startswith(signature)), "")
    if not image_format or (image_format == "webp" and data[8:12] != b"WEBP"):
        raise ToolError(f"Nothing was submitted: `image` {path} is not a PNG, JPEG or WebP file.")
    if len(data) > MAX_MESSAGE_BYTES:
        raise ToolError(f"Nothing was submitted: `image` {path} is larger than {MAX_MESSAGE_BYTES // 2**20} MiB.")
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def build_image_inputs(model: str, image_path: str) -> Json:
    field = next(field for substring, field in IMAGE_FIELD_BY_MODEL.items() if substring in model)
    data_url = encode_image_data_url(image_path)
    return {field: [data_url] if field.endswith("s") else data_url}


def iterate_file_urls(output: Any) -> Iterator[str]:
    """Yield the `url` of each file object in a model's JSON `output`, at any depth."""
    if isinstance(output, dict) and isinstance(output.get("url"), str):
        yield output["url"]
    elif isinstance(output, dict):
        yield from iterate_file_urls(list(output.values()))
    elif isinstance(output, list):
        for item in output:
            yield from iterate_file_urls(item)


class GenerationRequest:
    """One request to fal.ai's queue. Its `directory` is named by a hash of `model` and `inputs`."""

    def __init__(self, job: Job, model: str, inputs: Json) -> None:
        import hashlib

        self.job = job
        self.model = model
        self.inputs = inputs
        self.base_url = (os.environ.get("BLENDER_MCP_FAL") or "https://queue.fal.run").rstrip("/")
        request_hash = hashlib.sha256(json.dumps([model, inputs]).encode()).hexdigest()[:16]
        self.directory = os.path.join(GENERATED_ASSETS_DIRECTORY, request_hash)
        self.request_path = os.path.join(self.directory, "request.json")
        self.output_path = os.path.join(self.directory, "model.glb")

    def call_api(self, url: str, method: str = "GET", body: object = None) -> Json:
        """Send a request with FAL_KEY to `url`, which must have the same origin as the queue."""
        api_key = os.environ["FAL_KEY"].strip()
        if url.split("/")[:3] != self.base_url.split("/")[:3]:
            raise ToolError("fal.ai returned a URL on another host, so FAL_KEY was not sent. The scene is unchanged.")
        if not (api_key.isascii() and api_key.isprintable()):
            raise WebServiceError("FAL_KEY must contain only printable ASCII characters.", 0)
        return fetch_json(url, method, body, api_key)

    def submit_or_resume(self) -> Json:
        """Return the queue's URLs for this request. Submit it only if no unexpired submission is recorded."""
        create_directory(self.directory)
        is_recorded = os.path.exists(self.request_path)
        if is_recorded and time.time() - os.path.getmtime(self.request_path) > GENERATION_TTL_SECONDS:
            remove_path(self.request_path)
        try:
            open(self.request_path, "x").close()
        except FileExistsError:
            recorded_urls: Json | None = read_json_file(self.request_path)
            if recorded_urls:
                return recorded_urls
            raise ToolError(
                "This request was submitted before and its response was lost, so it may have been charged. It was not "
                "sent again: see fal.ai's dashboard, or change the request to pay for a new one."
            ) from None
        try:
            queue_urls = self.call_api(f"{self.base_url}/{self.model}", "POST", self.inputs)
        except WebServiceError as error:
            if error.status is not None and error.status < 500:  # the queue certainly did not accept it
                remove_path(self.request_path)
                raise
            raise ToolError(
                f"{error} The request may have been accepted and charged, so it is not sent again."
            ) from None
        write_json_file(self.request_path, queue_urls)
        return queue_urls

    def wait_for_completion(self, queue_urls: Json) -> None:
        """Poll the status with exponential backoff until the request completes or fails, or the job is cancelled."""
        failure_count = 0
        poll_interval = 0.2
        while not self.job.cancel_event.wait(poll_interval):
            poll_interval = min(poll_interval * 1.5, 3)
            try:
                status = self.call_api(queue_urls["status_url"])
            except WebServiceError as error:
                failure_count += 1
                if failure_count > MAX_STATUS_POLL_FAILURES or error.status in range(400, 429):
                    raise ToolError(f"{error} An identical call resumes this request at no further cost.") from None
                continue
            self.job.set_progress(omit_empty(fal=status["status"], queue_position=status.get("queue_position")))
            if status.get("error"):
                remove_path(self.request_path)
                raise WebServiceError(f"The model failed: {str(status['error'])[:300]}.", None)
            if status["status"] == "COMPLETED":
                return
        is_charged = self.job.progress.get("fal") == "IN_PROGRESS"
        if not is_charged:  # a charged request is left running, so that an identical call can resume it
            with contextlib.suppress(WebServiceError):  # if cancellation fails, the request stays resumable too
                self.call_api(queue_urls["cancel_url"], "PUT")
                remove_path(self.request_path)
        self.job.raise_if_cancelled()

    def generate_model(self) -> None:
        """Run or resume the request, and store the first GLB file of its output at `output_path`."""
        queue_urls = self.submit_or_resume()
        self.wait_for_completion(queue_urls)
        file_urls = deduplicate(iterate_file_urls(self.call_api(queue_urls["response_url"])))
        unchecked_path = self.output_path + ".unchecked"
        # File extensions are unreliable, so they only order the candidates, and the signature decides.
        for url in sorted(file_urls, key=lambda url: ".glb" not in url):
            download_files(self.job, [DownloadSpec(url, unchecked_path)])
            with open(unchecked_path, "rb") as file:
                is_glb = file.read(4) == b"glTF"
            if is_glb:
                os.replace(unchecked_path, self.output_path)
                return
            remove_path(unchecked_path)
        raise WebServiceError(f"{self.model} returned no GLB file. Choose another `model`.", None)


@tool(
    14,
    "Generate a model",
    target=ExecutionTarget.HOST,
    is_mutating=True,
    is_open_world=True,
    required_env_var="FAL_KEY",
)
def blender_generate(
    job: Job,
    *,
    prompt: str = "",
    image: Annotated[str, "An image file, instead"] = "",
    model: Annotated[str, "A fal.ai model ID"] = "",
    location: LocationArgument = (),
    size: Annotated[float, "Its longest side"] = 0,
) -> ToolResult:
    """COSTS MONEY: sends the prompt or image to fal.ai, and imports the generated 3D model. Takes minutes. An
    identical request returns the same model at no cost."""
    if bool(prompt) == bool(image):
        received = "both" if prompt else "neither"
        raise ToolError(f"Nothing was submitted: pass either `prompt` or `image`, got {received}.")
    model = model or (DEFAULT_IMAGE_MODEL if image else DEFAULT_TEXT_MODEL)
    if not re.fullmatch(r"[\w-]+(/\w[\w.-]*)+", model, re.ASCII):
        raise ToolError(
            f"Nothing was submitted: `model` must be an ID such as {DEFAULT_IMAGE_MODEL}, got {quote_value(model)}."
        )
    if len(location) not in (0, 3):
        raise ToolError(f"Nothing was submitted: `location` must be three numbers, got {quote_value(location)}.")
    check_import_size(size)
    request = GenerationRequest(job, model, build_image_inputs(model, image) if image else {"prompt": prompt})
    job.release_queue_slot()
    is_cached = os.path.exists(request.output_path)
    if not is_cached:
        with translate_format_errors("fal.ai"):
            request.generate_model()
    import_arguments = omit_empty(source=request.output_path, location=list(location), size=size)
    job.set_recorded_call(blender_import.__name__, import_arguments)  # so that a replay costs nothing
    try:
        result = job.call_in_blender(
            import_asset, source=request.output_path, extra_directories=(), onto=(), location=location, size=size
        )
    except ToolError as error:
        raise ToolError(f"{error} The generated model is stored at {request.output_path}.", error.outcome) from None
    fields = result.fields | {"file": request.output_path, "credit": f"Made by {model} on fal.ai"}
    if is_cached:
        fields["reused"] = True
    return result._replace(fields=fields)


# ======================================== MCP server (audit) ========================================
# The MCP protocol, and its two transports: stdio and Streamable HTTP. A --session process serves the same HTTP
# transport, and its client is here too.

# ---------------------------------------- Protocol ----------------------------------------
# Maps JSON-RPC messages to responses, with no I/O. A "modern" request names its protocol version in `_meta`, and a
# "legacy" one does not. No request depends on an earlier one, not even on `initialize`.

MODERN_MCP_VERSION = "2026-07-28"
LEGACY_MCP_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
SUPPORTED_MCP_VERSIONS = (MODERN_MCP_VERSION, *LEGACY_MCP_VERSIONS)
MCP_META_PREFIX = "io.modelcontextprotocol/"
MAX_BATCH_SIZE = 100
SERVER_INFO = {"name": "blender", "version": VERSION}
SERVER_INSTRUCTIONS = (
    "Start with blender_state. Build with bpy in blender_exec. Verify with blender_bounds, blender_check and "
    "blender_look. Save with blender_save."
)
# Called periodically during a tool call, with a notification to send or with None, so that it can detect a disconnect.
NotifyCallback = Callable[[Optional[Json]], None]


class JsonRpcErrorCode(enum.IntEnum):
    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    METHOD_NOT_FOUND = -32601
    INVALID_PARAMS = -32602
    HEADER_MISMATCH = -32020
    UNSUPPORTED_VERSION = -32022


class ProtocolError(Exception):
    def __init__(self, code: JsonRpcErrorCode, message: str, data: Json | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data

    def to_response(self, request_id: object = None) -> Json:
        """Return the error response. It has no `id` if `request_id` is None, because MCP's schemas forbid null."""
        response: Json = {"jsonrpc": "2.0"}
        response["error"] = omit_empty(code=self.code.value, message=str(self), data=self.data)
        if request_id is not None:
            response["id"] = request_id
        return response


def make_version_error(version: str) -> ProtocolError:
    """Return the error that rejects `version`. It never lists that version as supported."""
    data = {"supported": [other for other in SUPPORTED_MCP_VERSIONS if other != version], "requested": version[:40]}
    return ProtocolError(JsonRpcErrorCode.UNSUPPORTED_VERSION, "Unsupported protocol version", data)


def describe_size_limit(max_bytes: int) -> str:
    return f"The message is over the limit of {max_bytes} bytes"


def parse_message(data: bytes, max_bytes: int) -> Any:
    if len(data) > max_bytes:
        raise ProtocolError(JsonRpcErrorCode.INVALID_REQUEST, describe_size_limit(max_bytes))
    try:
        return parse_json(data)
    except ValueError as error:
        raise ProtocolError(JsonRpcErrorCode.PARSE_ERROR, f"Not valid JSON: {error}") from None


def encode_json_message(message: Any) -> bytes:
    """Return `message` as ASCII JSON. A lone surrogate becomes "?", because some clients drop a line that has one."""
    text = json.dumps(message, separators=(",", ":"), allow_nan=False)
    if "\\ud" in text:
        text = json.dumps(json.loads(to_compact_json(message).encode(errors="replace")))
    return text.encode()


def get_nested_field(value: Any, *keys: str) -> Any:
    """Return `value[key1][key2]...`, or None if a key is missing or a level is not a dict."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def is_valid_id(value: object) -> bool:
    """Return True if `value` can be a request id or a progress token. A bool cannot."""
    return type(value) in (str, int)


def get_request_id(message: Any) -> str | int | None:
    request_id: str | int = get_nested_field(message, "id")
    return request_id if is_valid_id(request_id) else None


def get_mcp_meta_field(message: Any, name: str) -> Any:
    return get_nested_field(message, "params", "_meta", MCP_META_PREFIX + name)


def is_modern_message(message: Any) -> bool:
    if get_nested_field(message, "method") == "server/discover":
        return True
    return get_mcp_meta_field(message, "protocolVersion") not in (None, *LEGACY_MCP_VERSIONS)


def validate_modern_message(message: Json) -> None:
    version = get_mcp_meta_field(message, "protocolVersion")
    if isinstance(version, str) and version != MODERN_MCP_VERSION:
        raise make_version_error(version)
    if version != MODERN_MCP_VERSION or not isinstance(get_mcp_meta_field(message, "clientCapabilities"), dict):
        text = f"_meta requires {MCP_META_PREFIX}protocolVersion and {MCP_META_PREFIX}clientCapabilities"
        raise ProtocolError(JsonRpcErrorCode.INVALID_PARAMS, text)


def build_progress_notification(progress_token: object, progress: int, status: Json) -> Json:
    params = {"progressToken": progress_token, "progress": progress, "message": to_compact_json(status)}
    return {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}


def save_response_image(response: RpcResponse, directory: str | None) -> tuple[str, RpcResponse]:
    """Write the image of `response` into `directory`, or else into the temporary directory.

    Return its path, or "" if none was written, and `response` with a warning for each failed write.
    """
    if not response.result.image:
        return "", response
    for candidate in deduplicate([directory, None]):
        try:
            return write_unique_file(candidate, "blender-", ".png", base64.b64decode(response.result.image)), response
        except OSError as error:
            cause = f"The image could not be written to {candidate or 'the temporary directory'}: {error.strerror}."
            response = append_warning(response, f"The call ran. {cause}")
    return "", response


class McpSession:
    """Handles the messages of one client.

    With `image_directory`, results have image paths in place of image content, which some models cannot read.
    """

    statuses_per_notification = 5  # the scheduler reports a status every 0.1 s

    def __init__(self, service: ToolService, client: Client, image_directory: str | None = None) -> None:
        self.service = service
        self.client = client
        self.image_directory = image_directory
        self.pending_calls: dict[object, threading.Event] = {}  # the cancel event of each request id

    def cancel_request(self, request_id: object) -> None:
        cancel_event = self.pending_calls.pop(request_id, None) if is_valid_id(request_id) else None
        if cancel_event:
            cancel_event.set()

    def handle_message(self, message: Any, notify: NotifyCallback) -> Any:
        """Return the response to `message`, None if it has none, or a function that blocks and returns either."""
        if not isinstance(message, list) or not message:
            return self.handle_single_message(message, notify)
        if len(message) > MAX_BATCH_SIZE:
            text = f"A batch may have at most {MAX_BATCH_SIZE} messages, got {len(message)}"
            return ProtocolError(JsonRpcErrorCode.INVALID_REQUEST, text).to_response()
        if any(map(is_modern_message, message)):
            return ProtocolError(JsonRpcErrorCode.INVALID_REQUEST, f"{MODERN_MCP_VERSION} has no batches").to_response()
        pending_responses = [self.handle_single_message(item, notify) for item in message]

        def wait_for_batch() -> list[Json] | None:
            responses = [pending() if callable(pending) else pending for pending in pending_responses]
            return [response for response in responses if response] or None

        return wait_for_batch

    def handle_single_message(self, message: Any, notify: NotifyCallback) -> Any:
        try:
            return self.dispatch_message(message, notify)
        except ProtocolError as error:
            return error.to_response(get_request_id(message))

    def dispatch_message(self, message: Any, notify: NotifyCallback) -> Any:
        if not isinstance(message, dict):
            raise ProtocolError(JsonRpcErrorCode.INVALID_REQUEST, "A message must be a JSON object")
        request_id = get_request_id(message)
        method = message.get("method")
        if method is None and ("result" in message or "error" in message):
            return None  # a response, although this server sends no requests
        if message.get("jsonrpc") != "2.0" or not isinstance(method, str) or ("id" in message and request_id is None):
            text = 'A request requires "jsonrpc":"2.0", a method, and a string or integer id'
            raise ProtocolError(JsonRpcErrorCode.INVALID_REQUEST, text)
        if request_id is None:
            if method == "notifications/cancelled":
                self.cancel_request(get_nested_field(message, "params", "requestId"))
            return None
        params = {} if message.get("params") is None else message["params"]
        if not isinstance(params, dict):
            raise ProtocolError(JsonRpcErrorCode.INVALID_PARAMS, f"params must be an object, got {quote_value(params)}")
        is_modern = is_modern_message(message)
        if is_modern:
            validate_modern_message(message)

        def build_response(result: Json | None) -> Json | None:
            if result is None:
                return None
            if is_modern:
                meta = {**result.get("_meta", {}), MCP_META_PREFIX + "serverInfo": SERVER_INFO}
                result = result | {"resultType": "complete", "_meta": meta}
            return {"jsonrpc": "2.0", "id": request_id, "result": result}

        if method != "tools/call":
            return build_response(self.handle_metadata_request(method, params, is_modern))
        wait_for_result = self.start_tool_call(request_id, params, notify)
        return lambda: build_response(wait_for_result())

    def handle_metadata_request(self, method: str, params: Json, is_modern: bool) -> Json:
        server_fields = {"capabilities": {"tools": {}}, "instructions": SERVER_INSTRUCTIONS}
        cache_fields = {"ttlMs": 0, "cacheScope": "private"} if is_modern else {}
        if method == "tools/list":
            return {"tools": [build_tool_definition(name) for name in self.service.list_tool_names()], **cache_fields}
        if method == "server/discover":
            return {"supportedVersions": list(SUPPORTED_MCP_VERSIONS), **server_fields, **cache_fields}
        if method == "initialize" and not is_modern:
            requested_version = params.get("protocolVersion")
            version = requested_version if requested_version in LEGACY_MCP_VERSIONS else LEGACY_MCP_VERSIONS[0]
            return {"protocolVersion": version, "serverInfo": SERVER_INFO, **server_fields}
        if method == "ping" and not is_modern:
            return {}
        raise ProtocolError(JsonRpcErrorCode.METHOD_NOT_FOUND, f"Unknown method: {quote_value(method)}")

    def start_tool_call(self, request_id: object, params: Json, notify: NotifyCallback) -> Callable[[], Json | None]:
        """Queue the call. Return a function that waits for its result, which is None if the client cancelled it."""
        name = params.get("name")
        if not isinstance(name, str) or name not in TOOLS:
            text = f"Unknown tool: {quote_value(name)}. The tools are {', '.join(self.service.list_tool_names())}"
            raise ProtocolError(JsonRpcErrorCode.INVALID_PARAMS, text)
        arguments = {} if params.get("arguments") is None else coerce_to_schema(params["arguments"], {"type": "object"})
        if arguments is None:
            text = f"arguments must be an object, got {quote_value(params['arguments'])}"
            raise ProtocolError(JsonRpcErrorCode.INVALID_PARAMS, text)
        if request_id in self.pending_calls:
            text = f"The id {quote_value(request_id)} belongs to a call that is still running"
            raise ProtocolError(JsonRpcErrorCode.INVALID_REQUEST, text)
        cancel_event = threading.Event()
        self.pending_calls[request_id] = cancel_event
        wait_for_response = self.submit_call(name, arguments, cancel_event, params.get("_meta"), notify)
        progress_token = get_nested_field(params, "_meta", "progressToken")
        status_counter = itertools.count(1)

        def is_awaited() -> bool:
            return self.pending_calls.get(request_id) is cancel_event

        def report_status(status: Json) -> None:
            progress, remainder = divmod(next(status_counter), self.statuses_per_notification)
            is_due = remainder == 0 and is_valid_id(progress_token) and is_awaited()
            notify(build_progress_notification(progress_token, progress, status) if is_due else None)

        def wait_for_result() -> Json | None:
            response = wait_for_response(report_status)
            if not is_awaited():
                return None
            self.pending_calls.pop(request_id, None)
            return self.build_tool_result(response)

        return wait_for_result

    def submit_call(
        self, name: str, arguments: Json, cancel_event: threading.Event, meta: Any, notify: NotifyCallback
    ) -> ResponseWaiter:
        """Pass a validated call to the service. Only SessionEndpoint uses the request's `meta`, and `notify`."""
        return self.service.submit_call(self.client, name, arguments, cancel_event)

    def build_tool_result(self, response: RpcResponse) -> Json:
        if self.image_directory:
            path, response = save_response_image(response, self.image_directory)
            fields = response.result.fields | omit_empty(picture=path)
            response = response._replace(result=response.result._replace(fields=fields, image=""))
        content = [{"type": "text", "text": response.to_text()}]
        if response.result.image:
            content.append({"type": "image", "data": response.result.image, "mimeType": "image/png"})
        return {"content": content, "isError": bool(response.error)}


# ---------------------------------------- Stdio transport ----------------------------------------


def read_line_batches(stream: io.RawIOBase) -> Iterator[list[bytes]]:
    """Yield the lines that each read of `stream` completes. An oversized line is shortened, but remains oversized."""
    partial_line = bytearray()
    while chunk := stream.read(2**20):
        lines = []
        for fragment in io.BytesIO(chunk):
            if len(partial_line) <= MAX_MESSAGE_BYTES:
                partial_line += fragment
            if fragment.endswith(b"\n"):
                lines.append(bytes(partial_line))
                partial_line.clear()
        yield lines
    yield [bytes(partial_line)]


def serve_stdio(session: McpSession) -> None:
    """Serve one message per line until standard input closes. Each tool call is awaited on its own thread."""
    output = open(os.dup(sys.stdout.fileno()), "wb")  # not sys.stdout, whose lock no thread may hold at exit
    output_lock = threading.Lock()
    response_threads = set()

    def write_message(message: Any) -> None:
        if message is not None:
            with output_lock, contextlib.suppress(OSError):  # the client has exited, so standard input closes too
                output.write(encode_json_message(message) + b"\n")
                output.flush()

    def wait_and_write(wait_for_response: Callable[[], Any]) -> None:
        write_message(wait_for_response())
        response_threads.discard(threading.current_thread())

    def handle_line(line: bytes) -> None:
        if len(line) <= MAX_MESSAGE_BYTES and not line.strip():
            return
        try:
            response = session.handle_message(parse_message(line, MAX_MESSAGE_BYTES), write_message)
        except ProtocolError as error:
            response = error.to_response()
        if callable(response):
            thread = threading.Thread(target=wait_and_write, args=(response,), daemon=True)
            response_threads.add(thread)
            thread.start()
        else:
            write_message(response)

    for lines in read_line_batches(io.FileIO(sys.stdin.fileno(), closefd=False)):
        with session.client.identity_lock:  # these calls were sent before the response to any of them
            for line in lines:
                handle_line(line)
    session.service.close(grace_seconds=2)
    for thread in list(response_threads):
        thread.join(1.5)


# ---------------------------------------- HTTP transport ----------------------------------------
# Streamable HTTP. A request is accepted only with the bearer token, and with an allowed Host and Origin.

MAX_HTTP_CONNECTIONS = 200
MAX_HTTP_CLIENTS = 1000  # whose state is retained
REQUEST_TIMEOUT_SECONDS = 10  # to receive a complete HTTP request
McpSessionFactory = Callable[[Client], McpSession]


class HttpSettings(NamedTuple):
    host: str
    port: int  # 0 selects a free port
    token: str
    extra_hosts: Sequence[str] = ()  # allowed in Host and Origin, in addition to `host` and the loopback names
    max_message_bytes: int = MAX_MESSAGE_BYTES
    max_connections: int = MAX_HTTP_CONNECTIONS

    def is_host_allowed(self, header_value: str) -> bool:
        """Return True if a Host or Origin header names an allowed host, with any port."""
        extra_hosts = (re.sub(r":\d+$", "", host.lower()) for host in self.extra_hosts)
        host = re.sub(r"^https?://|:\d+$", "", header_value.strip().lower())
        return host in ("localhost", "127.0.0.1", "[::1]", self.host, *extra_hosts)


def get_or_create_http_token() -> str:
    token = os.environ.get("BLENDER_MCP_TOKEN", "").strip()
    if token:
        return token
    path = os.path.join(DATA_DIRECTORY, "token")
    if not os.path.exists(path):
        write_file(path, os.urandom(32).hex().encode() + b"\n")
    os.chmod(path, 0o600)
    with open(path, encoding="utf-8-sig") as file:
        token = file.read().strip()
    if not token:
        raise ToolError(f"{path} is empty. Delete it to generate a new token.")
    write_log(f"the bearer token is in {path}")
    return token


class HttpRequestError(Exception):
    def __init__(self, status: int, text: str, headers: Json | None = None) -> None:
        super().__init__(text)
        self.status = status
        self.headers = headers or {}


def validate_http_request(method: str, path: str, headers: Message, settings: HttpSettings) -> None:
    """Raise HttpRequestError if the request must be rejected before its body is read."""
    import hmac

    for name, value in (("Host", headers.get("Host", "")), ("Origin", headers.get("Origin", "localhost"))):
        if not settings.is_host_allowed(value):
            advice = "Start the server with --allow-host NAME"
            raise HttpRequestError(403, f"The {name} {quote_value(value)} is not allowed. {advice}")
    scheme, _, token = headers.get("Authorization", "").strip().partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode("latin-1"), settings.token.encode()):
        raise HttpRequestError(401, "Send the header Authorization: Bearer <token>", {"WWW-Authenticate": "Bearer"})
    if path.partition("?")[0].rstrip("/") != "/mcp":
        raise HttpRequestError(404, f"The endpoint is /mcp, got {quote_value(path)}")
    if method != "POST":
        raise HttpRequestError(405, f"The method must be POST (Streamable HTTP), got {method}", {"Allow": "POST"})
    content_type = headers.get_content_type()
    if content_type != "application/json":
        raise HttpRequestError(415, f"Content-Type must be application/json, got {quote_value(content_type)}")


def read_http_body(headers: Message, stream: io.BufferedIOBase, max_bytes: int) -> bytes:
    if headers.get("Transfer-Encoding", "").strip().lower() == "chunked":
        return read_chunked_body(stream, max_bytes)
    content_length = headers.get("Content-Length", "").strip()
    if not re.fullmatch("[0-9]{1,18}", content_length) or "Transfer-Encoding" in headers:
        raise HttpRequestError(411, "Content-Length is required")
    if int(content_length) > max_bytes:
        raise HttpRequestError(413, describe_size_limit(max_bytes))
    return stream.read(int(content_length))


def read_chunked_body(stream: io.BufferedIOBase, max_bytes: int) -> bytes:
    body = bytearray()
    while True:
        chunk_header = re.fullmatch(rb"([0-9a-fA-F]{1,16})(;.*)?\r\n", stream.readline(1024))
        if not chunk_header:
            raise HttpRequestError(400, "The chunked body is malformed")
        chunk_size = int(chunk_header[1], 16)
        if len(body) + chunk_size > max_bytes:
            raise HttpRequestError(413, describe_size_limit(max_bytes))
        body += stream.read(chunk_size)
        while stream.readline(1024).strip():  # skip the chunk's CRLF, and any trailers after the last chunk
            pass
        if chunk_size == 0:
            return bytes(body)


def validate_mcp_headers(headers: Message, message: Any) -> None:
    """Check the version header. A modern request repeats fields of `message` in `headers`, and they must match."""
    header_version = headers.get("MCP-Protocol-Version", "").strip()
    if not is_modern_message(message) and header_version != MODERN_MCP_VERSION:
        if header_version and header_version not in LEGACY_MCP_VERSIONS:
            raise make_version_error(header_version)
        return
    if isinstance(message, list):
        raise ProtocolError(JsonRpcErrorCode.INVALID_REQUEST, f"{MODERN_MCP_VERSION} has no batches")
    if get_request_id(message) is None:
        return
    body_version = get_mcp_meta_field(message, "protocolVersion")
    if not body_version:
        raise ProtocolError(JsonRpcErrorCode.INVALID_PARAMS, f"_meta requires {MCP_META_PREFIX}protocolVersion")
    expected_headers = {"MCP-Protocol-Version": body_version, "Mcp-Method": message.get("method")}
    if message.get("method") == "tools/call":
        expected_headers["Mcp-Name"] = get_nested_field(message, "params", "name")
    for name, expected in expected_headers.items():
        encoded = f"=?base64?{base64.b64encode(str(expected).encode(errors='replace')).decode()}?="
        if headers.get(name, "").strip() not in (expected, encoded):
            text = f"The {name} header must be {quote_value(expected)}, as in the body"
            raise ProtocolError(JsonRpcErrorCode.HEADER_MISMATCH, f"{text}, got {quote_value(headers.get(name))}")
    validate_modern_message(message)


def get_http_status(message: Any, response: Any) -> int:
    code = get_nested_field(response, "error", "code")
    if code == JsonRpcErrorCode.METHOD_NOT_FOUND and is_modern_message(message):
        return 404
    if code == JsonRpcErrorCode.INVALID_REQUEST:
        return 400
    return 202 if response is None else 200


class HttpSessionRegistry:
    """Identifies HTTP clients by Mcp-Session-Id, or else by their IP address, User-Agent and clientInfo."""

    def __init__(self, create_session: McpSessionFactory) -> None:
        self.create_session = create_session
        self.sessions: dict[object, McpSession] = {}  # least recently used first
        self.lock = threading.Lock()

    def get_session(self, session_id: str, client_key: tuple[str, ...]) -> McpSession:
        key = session_id or client_key
        with self.lock:
            session = self.sessions.pop(key, None) or self.create_session(Client())
            self.sessions[key] = session
            evict_oldest_entries(self.sessions, MAX_HTTP_CLIENTS)
        # Several clients can have one `client_key`, and their request ids can collide. They share no pending calls.
        return session if session_id else self.create_session(session.client)


def create_http_server(create_session: McpSessionFactory, settings: HttpSettings) -> socketserver.TCPServer:
    """Return a server that is listening. Its classes are local, so that start-up does not import http.server."""
    import socketserver
    from http.server import BaseHTTPRequestHandler

    registry = HttpSessionRegistry(create_session)
    request_deadlines: dict[Any, float] = {}  # by connection: the time by which its next request must be complete

    class RequestHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True
        wbufsize = 2**16
        timeout = 30
        is_streaming = False

        def send_headers(self, status: int, headers: Json) -> None:
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()

        def send_json(self, status: int, message: Any, headers: Json | None = None) -> None:
            body = b"" if message is None else encode_json_message(message)
            content_headers = {"Content-Type": "application/json", "Content-Length": len(body)}
            self.send_headers(status, content_headers | (headers or {}))
            self.wfile.write(body)

        def send_event(self, message: Any) -> None:
            if not self.is_streaming:
                self.send_headers(200, {"Content-Type": "text/event-stream", "Connection": "close"})
                self.is_streaming = True
            self.wfile.write(b"data: " + encode_json_message(message) + b"\n\n")
            self.wfile.flush()

        def handle_one_request(self) -> None:
            request_deadlines[self.connection] = time.monotonic() + REQUEST_TIMEOUT_SECONDS
            super().handle_one_request()

        def handle_expect_100(self) -> bool:
            super().handle_expect_100()
            self.wfile.flush()
            return True

        def reject_request(self, error: HttpRequestError) -> None:
            response = ProtocolError(JsonRpcErrorCode.INVALID_REQUEST, str(error)).to_response()
            self.send_json(error.status, response, {"Connection": "close", **error.headers})
            self.wfile.flush()
            self.connection.shutdown(socket.SHUT_WR)
            while self.connection.recv(2**16):  # closing with unread data sends a reset, which discards the response
                pass

        def do_POST(self) -> None:
            message = None
            try:
                validate_http_request(self.command, self.path, self.headers, settings)
                body = read_http_body(self.headers, self.rfile, settings.max_message_bytes)
                message = parse_message(body, settings.max_message_bytes)
                validate_mcp_headers(self.headers, message)
            except HttpRequestError as error:
                self.reject_request(error)
            except ProtocolError as error:
                self.send_json(400, error.to_response(get_request_id(message)))
            else:
                request_deadlines[self.connection] = math.inf
                self.respond_to_message(message)

        do_GET = do_DELETE = do_PUT = do_OPTIONS = do_POST

        def respond_to_message(self, message: Any) -> None:
            is_modern = is_modern_message(message)
            starts_session = get_nested_field(message, "method") == "initialize" and not is_modern
            session_id = os.urandom(16).hex() if starts_session else self.headers.get("Mcp-Session-Id", "")[:200]
            client_info = to_compact_json(get_mcp_meta_field(message, "clientInfo"))[:200]
            client_key = self.client_address[0], self.headers.get("User-Agent", ""), client_info
            session = registry.get_session(session_id, client_key)

            def notify(notification: Json | None) -> None:
                if notification and "text/event-stream" in self.headers.get("Accept", ""):
                    with contextlib.suppress(OSError):  # the client has disconnected
                        self.send_event(notification)
                if is_modern and not is_socket_open(self.connection):  # a legacy client's disconnect does not cancel
                    session.cancel_request(get_request_id(message))

            response = session.handle_message(message, notify)
            if callable(response):
                response = response()
            if not self.is_streaming:
                headers = {"Mcp-Session-Id": session_id} if starts_session else None
                self.send_json(get_http_status(message, response), response, headers)
            elif response:
                self.send_event(response)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):  # not HTTPServer, whose host name lookup can stall on macOS
        daemon_threads = True
        allow_reuse_address = os.name != "nt"
        request_queue_size = 128
        timeout = 0.2  # of `handle_request`

        def verify_request(self, request: Any, client_address: Any) -> bool:
            request_deadlines[request] = time.monotonic() + REQUEST_TIMEOUT_SECONDS
            return len(request_deadlines) <= settings.max_connections

        def close_request(self, request: Any) -> None:
            request_deadlines.pop(request, None)
            request.close()

        def service_actions(self) -> None:
            for connection, deadline in list(request_deadlines.items()):
                if deadline < time.monotonic():
                    with contextlib.suppress(OSError):  # it is already closed
                        connection.shutdown(socket.SHUT_RDWR)

        def handle_error(self, request: Any, client_address: Any) -> None:
            error = sys.exc_info()[1]
            if not isinstance(error, OSError):  # which means that the client has disconnected
                write_log(f"an HTTP request failed: {error!r}")

    try:
        return Server((settings.host, settings.port), RequestHandler)
    except OSError as error:
        cause = f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}"
        raise ToolError(f"{cause}. Choose another port.") from None


def serve_http(create_session: McpSessionFactory, settings: HttpSettings) -> None:
    with create_http_server(create_session, settings) as server:
        write_log(f"serving http://{settings.host}:{server.server_address[1]}/mcp")
        server.serve_forever()


# ---------------------------------------- Session transport ----------------------------------------
# A --session is a background process that holds the session's lock and serves HTTP on 127.0.0.1. Its port and token
# are in an address file that only the owner can read, and it exits when that file is removed.

SESSIONS_DIRECTORY = os.path.join(DATA_DIRECTORY, "sessions")
SESSION_ADDRESS_VERSION = 2  # the files of release 2.0.0, which had another protocol, have no version
SESSION_IDLE_TIMEOUT_SECONDS = 1800
SESSION_LOCK_TIMEOUT_SECONDS = 90  # longer than EXIT_TIMEOUT_SECONDS, for which an exiting session can hold its lock
SESSION_CALL_KEY = "blender-mcp/call"  # in a request's `_meta`: the response timeout and the CallOptions
SESSION_RESPONSE_KEY = "blender-mcp/response"  # in a result's `_meta`: the RpcResponse, as JSON text


class SessionFiles:
    def __init__(self, name: str) -> None:
        self.name = name
        self.directory = os.path.join(SESSIONS_DIRECTORY, name)
        self.address_path = os.path.join(self.directory, "address.json")  # the port and token
        self.options_path = os.path.join(self.directory, "options.json")  # the command-line options
        self.state_path = os.path.join(self.directory, "state.json")  # the path of the open .blend file
        self.scene_path = os.path.join(self.directory, "scene.blend")  # exists if the scene has unsaved changes

    def poll_until(self, get_value: Callable[[], ItemT | None]) -> ItemT:
        """Return the first true result of `get_value`, which depends on another process releasing a lock."""
        deadline = time.monotonic() + SESSION_LOCK_TIMEOUT_SECONDS
        while not (value := get_value()):
            if time.monotonic() > deadline:
                cause = f"another process has locked the session {self.name!r} for {SESSION_LOCK_TIMEOUT_SECONDS} s"
                raise ToolError(f"Nothing ran: {cause}.")
            time.sleep(0.005)
        return value

    def acquire_guard(self) -> IO[bytes]:
        """Lock the file that serializes attempts on the session's lock, so that no probe is mistaken for a session."""
        return self.poll_until(lambda: try_lock_file(os.path.join(self.directory, "lock.guard")))

    def try_acquire_lock(self) -> IO[bytes] | None:
        """Return the session's lock, or None if a session process has it. The caller must hold the guard."""
        lock = try_lock_file(os.path.join(self.directory, "lock"))
        if lock:
            remove_path(self.address_path)  # left by a crash; another program may now have its port
        return lock

    def is_process_running(self) -> bool:
        """Return True if a session process has the lock. An address file that exists afterward is that process's."""
        with self.acquire_guard():
            lock = self.try_acquire_lock()
            if lock:
                lock.close()
        return lock is None

    def read_address(self) -> Json | None:
        """Return the address of the running session process, or None."""
        if not os.path.exists(self.address_path) or not self.is_process_running():
            return None
        address: Json | None = read_json_file(self.address_path)
        return address

    def stop_process(self) -> None:
        """Make the session process exit, and wait until it has released the lock or a new one has replaced it."""
        remove_path(self.address_path)
        self.poll_until(lambda: not self.is_process_running() or os.path.exists(self.address_path))


class SessionEndpoint(McpSession):
    """Handles a SessionClient's request in the session process, and calls `on_activity` at its start and end."""

    statuses_per_notification = 1  # the client checks for cancellation at each one

    def __init__(self, service: ToolService, client: Client, on_activity: Callable[[], None]) -> None:
        super().__init__(service, client)
        self.on_activity = on_activity

    def submit_call(
        self, name: str, arguments: Json, cancel_event: threading.Event, meta: Any, notify: NotifyCallback
    ) -> ResponseWaiter:
        try:
            timeout = meta[SESSION_CALL_KEY]["timeout"]
            options = CallOptions(**meta[SESSION_CALL_KEY]["options"])
        except (KeyError, TypeError):
            raise ProtocolError(JsonRpcErrorCode.INVALID_PARAMS, f"_meta requires {SESSION_CALL_KEY}") from None
        self.on_activity()
        wait_for_response = self.service.submit_call(self.client, name, arguments, cancel_event, timeout, options)
        notify(build_progress_notification(meta.get("progressToken"), 0, {"status": "queued"}))
        return wait_for_response

    def build_tool_result(self, response: RpcResponse) -> Json:
        self.on_activity()
        return {"content": [], "isError": bool(response.error), "_meta": {SESSION_RESPONSE_KEY: json.dumps(response)}}


class SessionServer:
    def __init__(self, files: SessionFiles, scheduler: JobScheduler) -> None:
        self.files = files
        self.scheduler = scheduler
        self.client = Client("session")  # shared by every process that calls this session
        self.last_activity_time = time.monotonic()

    def record_activity(self) -> None:
        self.last_activity_time = time.monotonic()

    def is_idle(self) -> bool:
        idle_seconds = time.monotonic() - self.last_activity_time
        return idle_seconds > SESSION_IDLE_TIMEOUT_SECONDS and not self.scheduler.has_unfinished_jobs()

    def create_endpoint(self, http_client: Client) -> SessionEndpoint:
        return SessionEndpoint(self.scheduler, self.client, self.record_activity)

    def serve_requests(self) -> None:
        """Serve until the address file is removed or the session is idle. The caller must hold the session's lock."""
        settings = HttpSettings(
            "127.0.0.1",
            0,
            os.urandom(32).hex(),
            max_message_bytes=2 * MAX_MESSAGE_BYTES,  # JSON escapes lengthen a script from standard input
            max_connections=MAX_QUEUED_JOBS + MAX_HTTP_CONNECTIONS,  # each queued call has a connection
        )
        with create_http_server(self.create_endpoint, settings) as server:
            address = {"port": server.server_address[1], "token": settings.token, "pid": os.getpid()}
            write_json_file(self.files.address_path, {"version": SESSION_ADDRESS_VERSION, **address})
            try:
                while os.path.exists(self.files.address_path) and not self.is_idle():
                    server.handle_request()
                    server.service_actions()
            finally:
                remove_path(self.files.address_path)  # before the port is released


class SessionClient:
    """A connection to a session process, for one call. It avoids http.client, whose import would slow each `call`."""

    def __init__(self, address: Json) -> None:
        self.token = address["token"]
        self.connection = socket.create_connection(("127.0.0.1", address["port"]), CONNECT_TIMEOUT_SECONDS)
        self.connection.settimeout(None)

    @staticmethod
    def try_connect(files: SessionFiles) -> SessionClient | None:
        """Return a connection if the session is running. Stop a process that uses another release's protocol."""
        address = files.read_address()
        if not address:
            return None
        if address.get("version") != SESSION_ADDRESS_VERSION:
            files.stop_process()
            return None
        try:
            session_client = SessionClient(address)
        except OSError:  # the process has just exited
            return None
        if files.read_address() == address:  # it still has the port, so no other program accepted the connection
            return session_client
        session_client.close()
        return None

    def close(self) -> None:
        self.connection.close()

    def encode_request(self, name: str, arguments: Json, timeout: float, options: CallOptions) -> bytes:
        meta = {
            MCP_META_PREFIX + "protocolVersion": MODERN_MCP_VERSION,
            MCP_META_PREFIX + "clientCapabilities": {},
            "progressToken": 1,
            SESSION_CALL_KEY: {"timeout": min(timeout, 10**9), "options": options._asdict()},  # JSON has no infinity
        }
        params = {"name": name, "arguments": arguments, "_meta": meta}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        return (
            "POST /mcp HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
            f"Authorization: Bearer {self.token}\r\nAccept: application/json, text/event-stream\r\n"
            f"MCP-Protocol-Version: {MODERN_MCP_VERSION}\r\nMcp-Method: tools/call\r\nMcp-Name: {name}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        ).encode()

    def exchange_messages(self, request: bytes) -> Generator[Json, None, None]:
        """Send `request`, and yield each message of the event stream or JSON body until the connection ends."""
        # A reset or a truncated message ends the iteration, and the caller reports the missing response.
        with self.connection.makefile("rb") as stream, contextlib.suppress(OSError, ValueError):
            self.connection.sendall(request)
            for line in stream:
                if line.startswith((b"data: ", b"{")):
                    yield json.loads(line.removeprefix(b"data: "))

    def submit_call(
        self, name: str, arguments: Json, cancel_event: threading.Event, timeout: float, options: CallOptions
    ) -> ResponseWaiter:
        """Return once the session has queued the call, so that consecutive calls run in order."""
        messages = self.exchange_messages(self.encode_request(name, arguments, timeout, options))
        rejection = get_nested_field(next(messages, None), "error", "message")
        if rejection:
            self.close()
            raise ToolError(f"Nothing ran: the session rejected the call. {rejection}.")

        def wait_for_response(on_status: StatusCallback) -> RpcResponse:
            try:
                for message in messages:
                    if "result" in message:
                        return RpcResponse.from_json(json.loads(message["result"]["_meta"][SESSION_RESPONSE_KEY]))
                    if cancel_event.is_set():
                        break
                    on_status(json.loads(message["params"]["message"]))
            finally:
                messages.close()
                self.close()  # which cancels an unfinished call
            text = "The session ended during this call, which was not sent again. Check with blender_state."
            return RpcResponse.from_error(ToolError(text, Outcome.UNREPEATABLE))

        return wait_for_response


# ======================================== Installation and CLI ========================================
# The command-line options and commands: serving MCP, `call`, `replay`, sessions, editing an MCP client's config,
# `bundle` and `doctor`.

# ---------------------------------------- Options ----------------------------------------

SUPPORTED_CLIENTS = ("claude-desktop", "claude-code", "cursor", "vscode", "codex")
CLI_USAGE = """%(prog)s [options]                    serve MCP on stdin and stdout
       %(prog)s [options] call TOOL [JSON]   call one tool; `call exec -` reads code from stdin
       %(prog)s [options] replay FILE        run a recording
       %(prog)s [options] doctor | install | uninstall | bundle OUT.mcpb | sessions | close"""
CLI_EXAMPLES = """examples:
  %(prog)s install --client cursor --name blender2 --port 9877
  %(prog)s call bounds '{"objects": ["Cube"]}'      or, in any shell: call bounds objects=Cube
  %(prog)s --session room --open room.blend call look
exit status: 0 success, 1 the call or check failed, 2 invalid usage"""


def parse_port(text: str) -> int:
    with contextlib.suppress(ValueError):  # reported below
        if 0 <= int(text) <= 65535:
            return int(text)
    raise ValueError(f"must be an integer between 0 and 65535, got {quote_value(text)}")


def parse_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):  # reported below
        if 0 < float(text) < 10**6:
            return float(text)
    raise ValueError(f"must be more than 0 and less than 1,000,000 seconds, got {quote_value(text)}")


def parse_line_range(text: str) -> range:
    first, dash, last = text.partition("-")
    if not last:
        last = str(10**9) if dash else first
    with contextlib.suppress(ValueError):  # reported below
        line_numbers = range(int(first or 1), int(last) + 1)
        if line_numbers:
            return line_numbers
    raise ValueError(f"must be N, FROM-, -TO, or FROM-TO with FROM at most TO, got {quote_value(text)}")


def parse_session_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,49}", text):
        valid_names = "1 to 50 letters, digits, '_', '.' or '-', not starting with '.' or '-'"
        raise ValueError(f"must be {valid_names}, got {quote_value(text)}")
    return text


def parse_path(text: str) -> str:
    """Return an absolute path, unless `text` starts with a variable that the MCP client expands."""
    return text if text.startswith("${") else os.path.abspath(os.path.expanduser(text))


def parse_executable(text: str) -> str:
    """As `parse_path`, except that a bare name remains, to be found on PATH."""
    return parse_path(text) if os.path.dirname(text) else text


class OptionSpec(NamedTuple):
    parse_value: Callable[[str], object] | None
    is_stored: bool  # in a config entry and in a session's options
    argparse_keywords: Json


def declare_option(
    help_text: str, metavar: str = "", parse_value: Callable[[str], object] = str, stored: bool = True, **keywords: Any
) -> Any:
    """Declare a field of Options. Without `metavar` it is a flag. `keywords` go to argparse's `add_argument`."""
    if not metavar:
        return OptionSpec(None, stored, {"help": help_text, "action": "store_true"})
    return OptionSpec(parse_value, stored, {"help": help_text, "metavar": metavar, **keywords})


class Options:
    """The parsed command line. A stored option that is absent is None, False or empty, so that options can merge."""

    positionals: list[str]  # the command and its operands
    host: str | None = declare_option("the add-on's host (default: BLENDER_MCP_HOST or 127.0.0.1)", "HOST")
    port: int | None = declare_option("the add-on's port (default: BLENDER_MCP_PORT or 9876)", "PORT", parse_port)
    headless: bool = declare_option("start a Blender process with no window, which needs no add-on")
    session: str | None = declare_option("as --headless, but persistent between calls", "NAME", parse_session_name)
    open: str | None = declare_option("the .blend or model file that a headless Blender opens", "FILE", parse_path)
    blender: str | None = declare_option("Blender, or a Python with bpy (default: BLENDER)", "PATH", parse_executable)
    wait: float | None = declare_option("the time until a call becomes a job (default: 45)", "SECONDS", parse_seconds)
    read_only: bool = declare_option("enable only the read-only tools")
    tools: str | None = declare_option("enable only these tools, such as exec,state,bounds,save", "LIST")
    offline: bool = declare_option("never connect to Poly Haven or fal.ai")
    assets: list[str] = declare_option("add a local asset library", "DIR", parse_path, action="append", default=[])
    pictures: str | None = declare_option("write images to this directory and return their paths", "DIR", parse_path)
    stock_timer: bool = declare_option("do not shorten the add-on's poll interval")
    record: str | None = declare_option("append each call to this file, for replay", "FILE", parse_path)
    lines: range | None = declare_option("replay only these lines", "FROM-TO", parse_line_range, stored=False)
    http: int | None = declare_option(
        "serve Streamable HTTP at /mcp (token: BLENDER_MCP_TOKEN)", "PORT", parse_port, stored=False
    )
    bind: str = declare_option(
        "the address on which --http listens (default: 127.0.0.1)", "ADDRESS", stored=False, default="127.0.0.1"
    )
    allow_host: list[str] = declare_option(
        "add a Host or Origin that --http accepts", "NAME", stored=False, action="append", default=[]
    )
    client: str = declare_option(
        ", ".join(SUPPORTED_CLIENTS), "NAME", stored=False, choices=SUPPORTED_CLIENTS, default=SUPPORTED_CLIENTS[0]
    )
    config: str | None = declare_option(
        "the client's config file, if not the default", "FILE", parse_path, stored=False
    )
    name: str = declare_option("the entry in that config (default: blender)", "ENTRY", stored=False, default="blender")
    force: bool = declare_option("let install replace another program's entry", stored=False)

    def __init__(self, values: Json) -> None:
        vars(self).update(values)

    @classmethod
    def list_specs(cls) -> list[tuple[str, str, OptionSpec]]:
        """Return the field name, the flag and the OptionSpec of each option."""
        fields = vars(cls).items()
        return [(name, "--" + name.replace("_", "-"), spec) for name, spec in fields if isinstance(spec, OptionSpec)]

    def copy_with(self, **changes: object) -> Options:
        return Options(vars(self) | changes)

    def to_server_args(self) -> list[str]:
        """Return the stored options that are set, as command-line arguments."""
        args = []
        for name, flag, spec in self.list_specs():
            value = getattr(self, name)
            if not (spec.is_stored and value):
                continue
            if value is True:
                args.append(flag)
            elif isinstance(value, list):
                for item in deduplicate(value):
                    args += [flag, item]
            else:
                args += [flag, f"{value:g}" if isinstance(value, float) else str(value)]
        return args

    def to_settings(self) -> ServiceSettings:
        tools = [resolve_tool_name(name) for name in self.tools.split(",")] if self.tools else []
        return ServiceSettings(self.wait or 45, self.read_only, tools, self.offline, self.assets)


def resolve_tool_name(text: str) -> str:
    """Return the name of the tool that `text` names, with or without the prefix. Raise ValueError if there is none."""
    name = "blender_" + text.strip().removeprefix("blender_")
    if name not in TOOLS:
        raise ValueError(f"there is no tool {name}; the closest match is {find_close_matches(name, TOOLS)[0]}")
    return name


@functools.cache
def build_argument_parser() -> argparse.ArgumentParser:
    import argparse

    def parse_argument(parse_value: Callable[[str], object], text: str) -> object:
        try:
            return parse_value(text)
        except ValueError as error:  # whose message argparse would discard
            raise argparse.ArgumentTypeError(str(error)) from None

    formatter = functools.partial(argparse.RawDescriptionHelpFormatter, width=110, max_help_position=24)
    parser = argparse.ArgumentParser(
        SCRIPT, CLI_USAGE, epilog=CLI_EXAMPLES, formatter_class=formatter, allow_abbrev=False
    )
    parser.add_argument("positionals", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=VERSION)
    for _, flag, spec in Options.list_specs():
        keywords = dict(spec.argparse_keywords)
        if spec.parse_value:
            keywords["type"] = functools.partial(parse_argument, spec.parse_value)
        parser.add_argument(flag, **keywords)
    return parser


def parse_options(args: Sequence[str]) -> Options:
    return Options(vars(build_argument_parser().parse_intermixed_args(args)))


def merge_cli_args(old_args: Sequence[str], new_args: Sequence[str]) -> list[str]:
    """Return `old_args` with each option of `new_args` replaced or appended."""

    def group_by_flag(args: Sequence[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = defaultdict(list)
        flag = ""
        for arg in args:
            if arg.startswith("--"):
                flag = arg.partition("=")[0]
            groups[flag].append(arg)
        return groups

    merged_groups = group_by_flag(old_args) | group_by_flag(new_args)
    return list(itertools.chain.from_iterable(merged_groups.values()))


def create_blender_connection(options: Options, environment: Mapping[str, str]) -> BlenderConnection:
    if options.headless or options.session:
        return HeadlessConnection(options.blender or environment.get("BLENDER", ""), StartupFile(options.open or ""))
    try:
        port = parse_port(environment.get("BLENDER_MCP_PORT") or "9876") if options.port is None else options.port
    except ValueError as error:
        raise ToolError(f"BLENDER_MCP_PORT {error}.") from None
    host = options.host or environment.get("BLENDER_MCP_HOST") or "127.0.0.1"
    return AddonConnection(host, port, not options.stock_timer)


def create_scheduler(connection: BlenderConnection, options: Options, quiet: bool = False) -> JobScheduler:
    recording = open_recording(options.record) if options.record else None
    return JobScheduler(connection, options.to_settings()._replace(quiet=quiet), recording)


# ---------------------------------------- Sessions ----------------------------------------
# A session process runs a JobScheduler for one headless Blender. It writes the scene to disk after each change, and
# the next process restores it after a `close`, the idle timeout or a crash.

SESSION_START_TIMEOUT_SECONDS = 30
SESSION_START_RETRY_SECONDS = 2


def read_session_args(files: SessionFiles) -> list[str]:
    return read_json_file(files.options_path) or []


def find_persisted_scene(files: SessionFiles) -> StartupFile | None:
    state = read_json_file(files.state_path)
    if not state:
        return None
    if os.path.exists(files.scene_path):
        return StartupFile(files.scene_path, state["file"], state.get("file_stamp"))
    return StartupFile(state["file"]) if state["file"] else None


class SessionConnection(HeadlessConnection):
    """A headless Blender whose scene is persisted after each mutating call."""

    def __init__(self, files: SessionFiles, options: Options) -> None:
        persisted_scene = find_persisted_scene(files)
        super().__init__(options.blender or "", persisted_scene or StartupFile(options.open or ""))
        self.files = files
        self.persisted_state = ""  # identifies the state of the scene that is on disk
        self.pending_warning = ""
        if persisted_scene:
            self.pending_warning = f"The session {files.name!r} had ended, and was restored with its scene."

    def get_restart_file(self) -> tuple[StartupFile, str]:
        startup_file = find_persisted_scene(self.files) or self.startup_file
        return startup_file, "the scene as it was after your last finished call."

    def send_request(self, pending_request: PendingRequest, request: RpcRequest) -> RpcResponse:
        if self.process and self.process.poll() is not None:
            self.pending_warning = self.restart_process("since your last call").error
            request = request._replace(known_identity=None)
        response = super().send_request(pending_request, request)
        spec = OPERATIONS[request.operation]
        if spec.is_mutating:
            error = self.persist_scene(request.client_id)
            if error:
                response = append_warning(response, f"The session could not write its scene to disk: {error}")
        if self.pending_warning and spec.truncation_hint:
            response = append_warning(response, f"{self.pending_warning} Its undo steps and script globals are lost.")
            self.pending_warning = ""
        return response

    def persist_scene(self, client_id: str) -> str:
        """Write the scene and the state file if the scene has changed. Return an error message, or ""."""
        arguments = {"path": self.files.scene_path, "previous_state_key": self.persisted_state}
        request = RpcRequest(persist_session_scene.__name__, arguments, client_id, None)
        response = super().send_request(PendingRequest(threading.Event()), request)
        fields = response.result.fields
        if not response.error and fields["state_key"] != self.persisted_state:
            self.persisted_state = fields.pop("state_key")
            write_json_file(self.files.state_path, {"version": 1, **fields})
        return response.error


def run_session_server(name: str) -> None:
    """Be the process of the session `name`, unless it already has one."""
    files = SessionFiles(name)
    with files.acquire_guard():
        lock = files.try_acquire_lock()
    if not lock:
        return
    with lock:
        options = parse_options(read_session_args(files))
        with contextlib.closing(create_scheduler(SessionConnection(files, options), options)) as scheduler:
            SessionServer(files, scheduler).serve_requests()


class SessionService(ToolService):
    """Forwards calls to a session process, which it starts if none is running."""

    def __init__(self, name: str, options: Options) -> None:
        self.files = SessionFiles(name)
        self.cli_options = options
        stored_args = read_session_args(self.files)
        self.stored_options = parse_options(stored_args)
        self.merged_options = parse_options(merge_cli_args(stored_args, options.to_server_args()))
        self.settings = self.merged_options.to_settings()

    def start_process(self) -> None:
        has_unsaved_scene = os.path.exists(self.files.scene_path)
        if has_unsaved_scene and self.merged_options.open != self.stored_options.open:
            raise ToolError(
                f"Nothing ran: the session {self.files.name!r} has unsaved work, which --open would replace. "
                "Save it, open the file in a script, or choose another name."
            )
        if self.cli_options.open and not has_unsaved_scene:
            remove_path(self.files.state_path)
        executable = find_blender_executable(self.merged_options.blender or os.environ.get("BLENDER", ""))
        self.stored_options = self.merged_options.copy_with(blender=executable, wait=None)
        write_json_file(self.files.options_path, self.stored_options.to_server_args())
        start_detached_server(["--session", self.files.name, "keep"])

    def check_startup_options(self) -> None:
        """Raise ToolError for an option that differs from the running process's, and applies only at its start."""
        for name in ("open", "record", "assets", "offline"):
            value = getattr(self.cli_options, name)
            if value and value != getattr(self.stored_options, name):
                cause = f"the session {self.files.name!r} is running without that --{name}"
                raise ToolError(f"Nothing ran: {cause}. `close` it first.")

    def connect_or_start(self) -> SessionClient:
        session_client = SessionClient.try_connect(self.files)
        if session_client:
            try:
                self.check_startup_options()
            except ToolError:
                session_client.close()
                raise
            return session_client
        deadline = time.monotonic() + SESSION_START_TIMEOUT_SECONDS
        next_start_time = -math.inf
        while time.monotonic() < deadline:
            if time.monotonic() > next_start_time:  # a new process exits if an exiting one still has the lock
                self.start_process()
                next_start_time = time.monotonic() + SESSION_START_RETRY_SECONDS
            time.sleep(0.01)
            session_client = SessionClient.try_connect(self.files)
            if session_client:
                return session_client
        cause = f"the session {self.files.name!r} did not start within {SESSION_START_TIMEOUT_SECONDS} s"
        raise ToolError(f"Nothing ran: {cause}.")

    def submit_call(
        self,
        client: Client,
        name: str,
        arguments: Json,
        cancel_event: threading.Event,
        timeout: float | None = None,
        options: CallOptions = DEFAULT_CALL_OPTIONS,
    ) -> ResponseWaiter:
        timeout = self.settings.get_response_timeout(timeout)
        options = options._replace(working_directory=os.getcwd())
        try:
            disabled_reason = self.settings.get_disabled_reason(name)
            if disabled_reason:
                raise ToolError(f"Nothing ran: {name} {disabled_reason}.")
            return self.connect_or_start().submit_call(name, arguments, cancel_event, timeout, options)
        except ToolError as error:
            response = RpcResponse.from_error(error)
            return lambda on_status: response


def close_session(name: str) -> None:
    files = SessionFiles(name)
    if not os.path.exists(files.options_path):
        raise ToolError(f"There is no session {name!r}. `sessions` lists them.")
    if files.read_address():
        files.stop_process()
    print(f"The session {name!r} is closed. Its next call restores its scene; to discard it, delete {files.directory}")


def print_sessions() -> None:
    names = sorted(os.listdir(SESSIONS_DIRECTORY)) if os.path.isdir(SESSIONS_DIRECTORY) else []
    for files in map(SessionFiles, names):
        status = "running" if files.read_address() else "closed"
        state = read_json_file(files.state_path) or {}
        filepath = state.get("file") or parse_options(read_session_args(files)).open or "untitled"
        suffix = ", with unsaved work" if os.path.exists(files.scene_path) else ""
        print(f"{files.name}: {status}, {filepath}{suffix}")
    if not names:
        print("There are no sessions.")


# ---------------------------------------- Client configs ----------------------------------------
# A config is edited as text: one entry is inserted or removed, and all other bytes remain, including comments.

JSON_TOKEN_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*"|//[^\n]*|/\*.*?\*/|[{}\[\]:,]|[^\s"{}\[\]:,/]+|\S', re.DOTALL)


def tokenize_json(text: str) -> list[re.Match[str]]:
    """Return the tokens of `text`, without comments."""
    return [token for token in JSON_TOKEN_PATTERN.finditer(text) if not token[0].startswith(("//", "/*"))]


def strip_json_comments(text: str) -> str:
    """Replace comments and trailing commas with spaces, which preserves line and column numbers."""
    tokens = tokenize_json(text)
    characters = list(re.sub(r"[^\n]", " ", text))
    for token, next_token in itertools.zip_longest(tokens, tokens[1:]):
        is_trailing_comma = token[0] == "," and next_token and next_token[0] in "}]"
        if not is_trailing_comma:
            characters[token.start() : token.end()] = token[0]
    return "".join(characters)


class JsonMemberSpan(NamedTuple):
    """The text offsets of one member of a JSON object."""

    name: str
    start: int
    value_start: int
    end: int
    comma_offset: int | None  # of the comma that follows the member


def parse_json_members(text: str, object_start: int) -> list[JsonMemberSpan]:
    """Return the members of the object whose "{" is at the offset `object_start`."""
    members = []
    depth = 0
    member_tokens: list[re.Match[str]] = []
    for token in tokenize_json(text):
        if token.start() <= object_start:
            continue
        if depth > 0 or token[0] not in (",", "}"):
            depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
            member_tokens.append(token)
            continue
        if member_tokens:
            key, _colon, value = member_tokens[:3]
            comma_offset = token.start() if token[0] == "," else None
            end = member_tokens[-1].end()
            members.append(JsonMemberSpan(json.loads(key[0]), key.start(), value.start(), end, comma_offset))
        if token[0] == "}":
            break
        member_tokens = []
    return members


def find_json_member(text: str, object_start: int, name: str) -> JsonMemberSpan | None:
    """Return the last member called `name`, which is the one that a client reads."""
    return next((member for member in reversed(parse_json_members(text, object_start)) if member.name == name), None)


def set_json_member(text: str, object_start: int, name: str, value: object, depth: int) -> str:
    """Return `text` with the member `name` replaced, or inserted first, and indented by `depth` levels."""
    newline = "\r\n" if "\r\n" in text else "\n"
    indent = newline + "  " * depth
    value_text = json.dumps(value, indent=2, ensure_ascii=False).replace("\n", indent)
    member = find_json_member(text, object_start, name)
    if member:
        return text[: member.value_start] + value_text + text[member.end :]
    separator = "," if parse_json_members(text, object_start) else indent[:-2]
    offset = object_start + 1
    return f"{text[:offset]}{indent}{to_compact_json(name)}: {value_text}{separator}{text[offset:]}"


def remove_json_member(text: str, object_start: int, name: str) -> str:
    """Return `text` without any member called `name`, its comma, and its line if nothing else is on it."""
    members = parse_json_members(text, object_start)
    for index, member in enumerate(members):
        if member.name != name:
            continue
        comma_offset = member.comma_offset
        if comma_offset is None and index > 0:
            comma_offset = members[index - 1].comma_offset
        preceding_newline = re.search(r"\r?\n$", text[: member.start].rstrip(" \t"))
        following_newline = re.match(r",?[ \t]*\r?\n", text[member.end :])
        start = preceding_newline.start() if preceding_newline and following_newline else member.start
        removed_offsets = {*range(start, member.end), comma_offset}
        remainder = "".join(character for offset, character in enumerate(text) if offset not in removed_offsets)
        return remove_json_member(remainder, object_start, name)
    return text


def get_default_config_path(client: str) -> str:
    home = os.path.expanduser("~")
    by_platform = {"darwin": os.path.join(home, "Library", "Application Support"), "win32": os.environ.get("APPDATA")}
    config_root = by_platform.get(sys.platform) or os.environ.get("XDG_CONFIG_HOME") or os.path.join(home, ".config")
    # The Microsoft Store build of Claude Desktop has its own directory.
    packages_pattern = os.path.join(glob.escape(os.environ.get("LOCALAPPDATA") or home), "Packages")
    store_directories = glob.glob(os.path.join(packages_pattern, "Claude_*", "LocalCache", "Roaming", "Claude"))
    claude_directory = store_directories[0] if store_directories else os.path.join(config_root, "Claude")
    return {
        "claude-desktop": os.path.join(claude_directory, "claude_desktop_config.json"),
        "claude-code": os.path.join(home, ".claude.json"),
        "cursor": os.path.join(home, ".cursor", "mcp.json"),
        "vscode": os.path.join(config_root, "Code", "User", "mcp.json"),
        "codex": os.path.join(home, ".codex", "config.toml"),
    }[client]


def get_script_argv(entry: Any) -> list[str]:
    """Return the command line of `entry` from this script's path on, or [] if `entry` runs another program."""
    if not isinstance(entry, dict) or not isinstance(entry.get("args", []), list):
        return []
    argv = map(str, (entry.get("command"), *entry.get("args", [])))
    return list(itertools.dropwhile(lambda arg: re.split(r"[/\\}]", arg)[-1] != SCRIPT, argv))


class ClientConfig:
    """The config file in which an MCP client lists its servers."""

    def __init__(self, client: str, path: str | None) -> None:
        self.client = client
        self.path = path or get_default_config_path(client)
        self.servers_key = "servers" if client == "vscode" else "mcpServers"
        # Claude Code rewrites its default config while it runs, and Python 3.9 cannot parse Codex's TOML.
        self.is_editable = client != "codex" and (client != "claude-code" or bool(path))
        self.is_editor = client in ("vscode", "cursor")  # these allow comments and expand variables

    def read_bytes(self) -> bytes:
        try:
            with open(self.path, "rb") as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def read_text(self) -> str:
        """Return the text, with an empty object appended if it has no JSON value."""
        text = self.read_bytes().decode("utf-8-sig")
        return text if tokenize_json(text) else text + "{}\n"

    def read_servers(self) -> Json:
        try:
            text = self.read_text()
            document = json.loads(strip_json_comments(text) if self.is_editor else text)
        except json.JSONDecodeError as error:
            cause = f"line {error.lineno}, column {error.colno}: {error.msg}"
            raise ToolError(f"{self.path} is not valid JSON ({cause}).") from None
        except (OSError, ValueError) as error:
            raise ToolError(f"{self.path} cannot be read: {error}.") from None
        servers = document.get(self.servers_key, {}) if isinstance(document, dict) else None
        if not isinstance(servers, dict):
            raise ToolError(f'{self.path} must contain a JSON object whose "{self.servers_key}" is an object.')
        return servers

    def read_servers_object(self) -> tuple[str, int]:
        """Return the text, with an empty servers object inserted if it has none, and that object's offset."""
        text = self.read_text()
        root_start = tokenize_json(text)[0].start()
        while not (servers := find_json_member(text, root_start, self.servers_key)):
            text = set_json_member(text, root_start, self.servers_key, {}, 1)
        return text, servers.value_start

    def set_entry(self, name: str, entry: Json) -> None:
        """Write the entry `name`. An existing entry for this server retains its other keys, such as `env`."""
        text, servers_start = self.read_servers_object()
        member = find_json_member(text, servers_start, name)
        if member and get_script_argv(self.read_servers()[name]):
            for key, value in entry.items():
                text = set_json_member(text, member.value_start, key, value, 3)
        else:
            text = set_json_member(text, servers_start, name, entry, 2)
        self.write_text(text)

    def remove_entry(self, name: str) -> None:
        text, servers_start = self.read_servers_object()
        self.write_text(remove_json_member(text, servers_start, name))

    def write_text(self, text: str) -> None:
        """Replace the file, after writing a backup beside it if its content changes."""
        old_data = self.read_bytes()
        new_data = text.encode(errors="backslashreplace")
        if old_data and old_data != new_data:
            directory, filename = os.path.split(self.path)
            prefix = f"{filename}.{time.strftime('%Y%m%d-%H%M%S')}."
            print(f"Backed up the config to {write_unique_file(directory, prefix, '.bak', old_data)}")
        write_file(self.path, new_data)

    def expand_variables(self, text: str) -> str:
        if not self.is_editor:
            return text
        text = text.replace("${userHome}", os.path.expanduser("~"))
        text = re.sub(r"\$\{(/|pathSeparator)\}", lambda _: os.sep, text)
        text = text.replace("${workspaceFolder}", os.path.dirname(os.path.dirname(self.path)))
        return re.sub(r"\$\{env:(\w+)\}", lambda match: os.environ.get(match[1], ""), text)

    def format_manual_setup(self, name: str, entry: Json) -> str:
        """Return the instructions with which the user can add `entry`."""
        import shlex
        import subprocess

        if self.client == "claude-code" and not self.is_editable:
            argv = ["claude", "mcp", "add", "--scope", "user", name, "--", entry["command"], *entry["args"]]
            return f"Run:\n{subprocess.list2cmdline(argv) if os.name == 'nt' else shlex.join(argv)}"
        if self.client == "codex":
            table_name = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else to_compact_json(name)
            lines = (f"{key} = {to_compact_json(value)}" for key, value in entry.items())
            return "\n".join([f"Add to {self.path}:", f"[mcp_servers.{table_name}]", *lines])
        entry_text = json.dumps(entry, indent=2, ensure_ascii=False)
        return f'Add under "{self.servers_key}" in {self.path}:\n{to_compact_json(name)}: {entry_text}'


# ---------------------------------------- Installation and doctor ----------------------------------------

INSTALLED_SCRIPT_PATH = os.path.join(DATA_DIRECTORY, SCRIPT)
CONFIG_REGISTRY_PATH = os.path.join(DATA_DIRECTORY, "configs.json")  # the configs that may use the installed script
MANAGED_PREFERENCES_DIRECTORY = "/Library/Managed Preferences"
BLOCKING_POLICIES = {  # by key in Claude Desktop's managed preferences: the value that blocks, and its effect
    "isLocalDevMcpEnabled": (False, "disables all servers in the config"),
    "isDesktopExtensionEnabled": (False, "blocks the bundle"),
    "isDesktopExtensionSignatureRequired": (True, "blocks the bundle, which is not signed"),
}


def read_script_bytes() -> bytes:
    with open(__file__, "rb") as file:
        return file.read()


def get_stable_python_path() -> str:
    """Return this interpreter's path. For Apple's, return its launcher, since the developer tools can move."""
    is_apple_python = re.match(r"/Library/Developer/CommandLineTools/|.*\.app/Contents/Developer/", sys.executable)
    return "/usr/bin/python3" if sys.platform == "darwin" and is_apple_python else sys.executable


def read_registered_configs() -> list[str]:
    return read_json_file(CONFIG_REGISTRY_PATH) or []


def install_script(config: ClientConfig) -> None:
    """Copy this file into DATA_DIRECTORY, since macOS can deny a server access to Downloads, Documents and Desktop."""
    write_file(INSTALLED_SCRIPT_PATH, read_script_bytes())
    write_json_file(CONFIG_REGISTRY_PATH, deduplicate([*read_registered_configs(), config.path]))


def install_server(options: Options) -> None:
    config = ClientConfig(options.client, options.config)
    name = options.name
    if options.headless and not options.blender:
        options = options.copy_with(blender=os.environ.get("BLENDER"))
    entry = omit_empty(type="stdio" if config.client == "vscode" else None, command=get_stable_python_path())
    entry["args"] = [INSTALLED_SCRIPT_PATH, *options.to_server_args()]
    if not config.is_editable:
        install_script(config)
        print(f"Copied the server to {INSTALLED_SCRIPT_PATH}. {config.format_manual_setup(name, entry)}")
        return
    try:
        servers = config.read_servers()
    except ToolError as error:
        install_script(config)
        instructions = config.format_manual_setup(name, entry)
        raise ToolError(f"{error} It was not modified. Fix it and run this again, or: {instructions}") from None
    old_argv = get_script_argv(servers.get(name))
    if name in servers and not old_argv and not options.force:
        advice = "Pass --name OTHER, or --force to replace it."
        raise ToolError(f"{config.path} has an entry {name!r} for another program. {advice}")
    entry["args"] = [INSTALLED_SCRIPT_PATH, *merge_cli_args(old_argv[1:], options.to_server_args())]
    install_script(config)
    config.set_entry(name, entry)
    print(f"{name!r} in {config.path} now runs: {' '.join([entry['command'], *entry['args']])}")
    if config.client == "claude-desktop":
        print("If Claude Desktop is running, it may write its old config back: quit it fully, and run this again.")
        for message in find_policy_restrictions(MANAGED_PREFERENCES_DIRECTORY).values():
            print(message)
    print("Restart the client. `doctor` checks the installation and the connection to Blender.")


def uninstall_server(config: ClientConfig, name: str) -> None:
    """Remove the entry `name`, and the installed script once no registered config refers to it."""
    if not config.is_editable:
        action = f"run `claude mcp remove --scope user {name}`"
        if config.client == "codex":
            action = f"delete [mcp_servers.{name}]"
        print(f"To remove the entry from {config.path}, {action}. Then run this again to remove the script.")
    elif name not in (servers := config.read_servers()):
        print(f"{config.path} has no entry {name!r}.")
    elif not get_script_argv(servers[name]):
        raise ToolError(f"The entry {name!r} in {config.path} is for another program, and was not removed.")
    else:
        config.remove_entry(name)
        print(f"Removed {name!r} from {config.path}")
    config_paths = [config.path, *read_registered_configs()]
    if not any(SCRIPT.encode() in ClientConfig(config.client, path).read_bytes() for path in config_paths):
        for path in filter(os.path.exists, (INSTALLED_SCRIPT_PATH, CONFIG_REGISTRY_PATH)):
            remove_path(path)
            print(f"Removed {path}")


def write_bundle(path: str) -> None:
    import zipfile

    if not path.endswith(".mcpb"):
        raise ToolError(f"{path} was not written: a bundle's name must end in .mcpb.")
    port = {"type": "number", "title": "Port", "description": "As in the add-on's preferences", "default": 9876}
    command = {"command": "/usr/bin/python3", "args": ["${__dirname}/" + SCRIPT, "--port", "${user_config.port}"]}
    manifest = {
        "manifest_version": "0.3",
        "name": "blender-mcp",
        "display_name": "Blender",
        "version": VERSION,
        "description": "Model, measure, preview and save Blender scenes, through the Blender Lab add-on.",
        "author": {"name": "The blender_mcp_server authors"},
        "license": "MIT",
        "server": {
            "type": "python",
            "entry_point": SCRIPT,
            "mcp_config": {**command, "platform_overrides": {"win32": {"command": "python"}}},
        },
        "user_config": {"port": {**port, "min": 1, "max": 65535}},
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", json.dumps(manifest, indent=2))
        archive.writestr(SCRIPT, read_script_bytes())
    write_file(os.path.abspath(path), buffer.getvalue())
    print(f"Wrote {path}. Double-click it to install it in Claude Desktop.")


def find_policy_restrictions(directory: str) -> dict[str, str]:
    """Return a message for each key of BLOCKING_POLICIES that the managed preferences in `directory` enforce.

    The user's preferences override the machine's.
    """
    import getpass
    import plistlib

    if not os.path.isdir(directory):
        return {}
    messages = {}
    for policy_directory in (directory, os.path.join(directory, getpass.getuser())):
        path = os.path.join(policy_directory, "com.anthropic.claudefordesktop.plist")
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:  # either file may be absent
            policy = plistlib.load(file)
            for key in BLOCKING_POLICIES.keys() & policy.keys():
                blocking_value, effect = BLOCKING_POLICIES[key]
                if policy[key] == blocking_value:
                    setting = f"{key}={str(blocking_value).lower()}"
                    messages[key] = f"Policy: {setting} in {path} {effect}. Ask this Mac's administrator."
                else:
                    messages.pop(key, None)
    return messages


def find_config_entry_errors(config: ClientConfig, entry: Json) -> Iterator[str]:
    import shutil

    command = config.expand_variables(str(entry.get("command")))
    script_path = config.expand_variables(get_script_argv(entry)[0])
    if any(path.startswith(("~", "$")) for path in (command, script_path)):
        yield "its path has a ~ or $, which this client does not expand"
    elif not os.path.isabs(script_path) or not os.path.isfile(script_path):
        yield f"there is no script at the absolute path {script_path}"
    elif not shutil.which(command):
        yield f"there is no executable {command}"
    for name in ("Downloads", "Documents", "Desktop"):
        if os.path.realpath(script_path).startswith(os.path.realpath(os.path.expanduser(f"~/{name}")) + os.sep):
            yield f"the script is in {name}, a protected directory to which macOS can deny a server access"


class Doctor:
    """Checks Python, the client's config and the connection to Blender, and prints one line per check."""

    def __init__(self, config: ClientConfig) -> None:
        self.config = config
        self.all_passed = True

    def report_pass(self, text: str) -> None:
        print("ok  ", text)

    def report_note(self, text: str) -> None:
        print("note", text)

    def report_failure(self, text: str) -> None:
        print("FAIL", text)
        self.all_passed = False

    def run_checks(self, options: Options) -> bool:
        """Return True if all checks pass. Server options in `options` take precedence over the config's entries."""
        self.report_pass(f"Python {sys.version.split()[0]} at {sys.executable}")
        if self.config.client == "claude-desktop":
            for key, message in find_policy_restrictions(MANAGED_PREFERENCES_DIRECTORY).items():
                report = self.report_failure if key == "isLocalDevMcpEnabled" else self.report_note
                report(message)
        entries = self.read_entries(is_required=self.config.is_editable and not (options.headless or options.session))
        has_server_options = bool(options.to_server_args())
        for name, entry in entries.items():
            self.check_entry(name, entry)
            if not has_server_options:
                args = [self.config.expand_variables(arg) for arg in get_script_argv(entry)[1:]]
                namespace, _ = build_argument_parser().parse_known_args(args)
                variables = {key: str(value) for key, value in dict(entry.get("env") or {}).items()}
                self.check_blender(Options(vars(namespace)), variables)
        if has_server_options or not entries:
            self.check_blender(options, {})
        return self.all_passed

    def read_entries(self, is_required: bool) -> Json:
        """Return the config's entries for this server. Their absence is a failure if `is_required`."""
        try:
            servers = {} if self.config.client == "codex" else self.config.read_servers()
        except ToolError as error:
            self.report_failure(f"{error} Fix it, or the client will start no server.")
            return {}
        entries = {name: entry for name, entry in servers.items() if get_script_argv(entry)}
        if not entries:
            report = self.report_failure if is_required else self.report_note
            report(f"No entry for this server was read from {self.config.path}. Quit the client, and run `install`.")
        return entries

    def check_entry(self, name: str, entry: Json) -> None:
        errors = list(find_config_entry_errors(self.config, entry))
        if errors:
            self.report_failure(f"Entry {name!r} in {self.config.path}: {'; '.join(errors)}. Run `install`.")
        else:
            self.report_pass(f"Entry {name!r} in {self.config.path}")

    def check_blender(self, options: Options, variables: dict[str, str]) -> None:
        with contextlib.closing(create_blender_connection(options, {**variables, **os.environ})) as connection:
            if isinstance(connection, AddonConnection):
                # If this fails, the first request of `check_requests` reports the cause.
                with contextlib.suppress(OSError, ResponseTimeoutError), connection.open_socket():
                    self.report_pass(f"Port: a program is listening at {connection.address}")
            self.check_requests(connection, options.stock_timer)

    def check_requests(self, connection: BlenderConnection, uses_stock_timer: bool) -> None:
        use_fast_timer = connection.uses_socket and not uses_stock_timer
        arguments = {"uses_socket": connection.uses_socket, "use_fast_timer": use_fast_timer}
        request = RpcRequest(describe_blender.__name__, arguments, "doctor", None)
        first_response = connection.run_request(PendingRequest(threading.Event()), request)
        if first_response.error:
            self.report_failure(first_response.error)
            return
        fields = first_response.result.fields
        self.report_pass(
            "Add-on: the Blender Lab add-on responds" if connection.uses_socket else "Headless Blender starts"
        )
        self.report_pass(f"Blender {fields['version']}, with {describe_filepath(fields['file'])} open")
        start_time = time.monotonic()
        timed_responses = [connection.run_request(PendingRequest(threading.Event()), request) for _ in range(2)]
        milliseconds = 1000 * (time.monotonic() - start_time) / len(timed_responses)
        if any(response.error for response in timed_responses):
            self.report_failure("Round trip: Blender stopped responding")
            return
        suffix = ", with the stock timer" if uses_stock_timer else ""
        self.report_pass(f"Round trip: {milliseconds:.1f} ms{suffix}")
        responses = [first_response, *timed_responses]
        for warning in deduplicate(warning for response in responses for warning in response.result.warnings):
            self.report_failure(warning)
        if use_fast_timer and not fields["has_fast_timer"]:
            self.report_note("The add-on's poll interval cannot be shortened, so each call takes 0.25 s or more.")


# ---------------------------------------- Commands ----------------------------------------
# Each run executes one command. On exit it closes its service, which cancels a script that is still running.

OPERAND_COUNT_RANGES = {  # by command: the minimum and maximum. The command "" serves MCP
    "call": (1, 99),
    **dict.fromkeys(("replay", "bundle"), (1, 1)),
    **dict.fromkeys(("", "doctor", "install", "uninstall", "sessions", "close", "keep"), (0, 0)),
}


def start_service(options: Options, quiet: bool = False) -> ToolService:
    if options.session:
        return SessionService(options.session, options)
    return create_scheduler(create_blender_connection(options, os.environ), options, quiet)


@contextlib.contextmanager
def open_shell_client(service: ToolService) -> Iterator[Client]:
    """Yield the Client of `call` or `replay`. All runs on one add-on share it, and so detect a change of file."""
    connection = service.connection if isinstance(service, JobScheduler) else None
    if not isinstance(connection, AddonConnection):
        yield Client()
        return
    path = os.path.join(DATA_DIRECTORY, "callers", re.sub(r"[^\w.]", "-", connection.address) + ".json")
    stored_identity = read_json_file(path)
    client = Client("shell", BlenderIdentity(*stored_identity) if stored_identity else None)
    try:
        yield client
    finally:
        if client.known_identity and list(client.known_identity) != stored_identity:
            with contextlib.suppress(OSError):  # the call has run, and must not be reported as failed
                write_json_file(path, client.known_identity)


def show_progress(status: Json) -> None:
    if sys.stderr.isatty():
        print(to_compact_json(status), end="\x1b[K\r", file=sys.stderr)


def parse_call_arguments(tool_name: str, operands: Sequence[str]) -> Json:
    """Parse `operands` as name=value pairs or a JSON object. "-" reads a script, or else JSON, from standard input."""
    if all(re.match(r"\w+=", operand) for operand in operands):
        return dict(operand.split("=", 1) for operand in operands)
    text = " ".join(operands)
    if text == "-":
        data = sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1)
        if len(data) > MAX_MESSAGE_BYTES:
            raise ToolError(f"Nothing ran: standard input is over the limit of {MAX_MESSAGE_BYTES} bytes.")
        text = data.decode("utf-8-sig")
        if "code" in build_input_schema(TOOLS[tool_name].handler)["properties"]:
            return {"code": text}
    arguments: Json | None = coerce_to_schema(text, {"type": "object"})
    if arguments is None:
        expected = """one JSON object or name=value pairs, such as '{"objects": ["Cube"]}' or objects=Cube"""
        raise ValueError(f"the arguments must be {expected}, got {quote_value(text)}")
    return arguments


def run_call_command(options: Options, tool_name: str, arguments: Json) -> bool:
    with contextlib.closing(start_service(options)) as service, open_shell_client(service) as client:
        timeout = options.wait if options.session and options.wait else math.inf  # only a session's jobs outlive us
        wait_for_response = service.submit_call(client, tool_name, arguments, threading.Event(), timeout)
        response = wait_for_response(show_progress)
        recovery_path = service.close()
    if recovery_path and response.known_identity and response.known_identity.has_unsaved_changes:
        advice = f"Save in the same script, or use --session NAME. A copy is in {recovery_path}"
        response = append_warning(response, f"This edit was not saved, and its headless Blender has exited. {advice}")
    image_path, response = save_response_image(response, options.pictures)
    print(response.to_text())
    if image_path:
        print(image_path)
    return not response.error


class ReplayRunner:
    """Runs a recording. It stops if the scene differs from the recorded one, and saves only the recorded files."""

    def __init__(self, service: ToolService, client: Client, path: str, starts_at_first_entry: bool) -> None:
        self.service = service
        self.client = client
        self.path = path
        self.recorded_fingerprint = ""  # after the previous entry
        self.compare_fingerprints = starts_at_first_entry  # once an entry is missing, the scenes are expected to differ
        self.is_expected_file_open = True  # inferred, for entries that have no `file`

    def stop_replay(self, entry: RecordingEntry, cause: str, can_resume: bool = False) -> NoReturn:
        print("failed")
        if can_resume:
            cause += f" To continue anyway, replay with --lines {entry.line_number + 1}- on this scene."
        raise ToolError(f"The replay stopped at line {entry.line_number} of {self.path}:\n{cause}")

    def run_entries(self, entries: Sequence[RecordingEntry]) -> None:
        for count, entry in enumerate(entries, 1):
            print(f"[{count}/{len(entries)}] line {entry.line_number}: {entry.tool}", end=" ", flush=True)
            print(self.run_entry(entry))

    def run_entry(self, entry: RecordingEntry) -> str:
        """Run or skip `entry`, and return the text that reports it."""
        if entry.status == "unrepeatable":
            cause = "When recorded, this call failed and left changes that cannot be repeated."
            self.stop_replay(entry, cause, can_resume=True)
        if entry.has_external_changes and self.recorded_fingerprint:
            self.stop_replay(entry, "The scene had an external edit before this call, which was not recorded.")
        if entry.scene_fingerprints:
            self.compare_fingerprints &= self.recorded_fingerprint in ("", entry.scene_fingerprints[0])
            self.recorded_fingerprint = entry.scene_fingerprints[1]
        if entry.status in ("failed", "cancelled"):
            self.is_expected_file_open &= not entry.may_have_changed_file
            return f"skipped: recorded as {entry.status}"
        if TOOLS[entry.tool].required_env_var:
            self.stop_replay(entry, f"{entry.tool} costs money, and is never replayed.")
        is_save = entry.tool == blender_save.__name__
        if is_save and not entry.arguments.get("path") and not self.is_recorded_file_open(entry):
            return "skipped: the open file is not the one that it saved"
        sets_open_file = is_save and not entry.arguments.get("copy")
        recorded_filepath = entry.file if entry.file is not None or self.is_expected_file_open else ""
        options = CallOptions(is_traced=True, recorded_filepath=recorded_filepath)
        response = self.service.call_and_wait(self.client, entry.tool, entry.arguments, show_progress, options)
        if response.outcome is Outcome.EXISTS:
            self.is_expected_file_open &= not sets_open_file
            return "skipped: its file exists already"
        if response.error and not (entry.status == "partial" and response.outcome is Outcome.PARTIAL):
            self.stop_replay(entry, response.error)
        self.check_fingerprints(entry, response.trace)
        self.is_expected_file_open |= sets_open_file
        return "done" if TOOLS[entry.tool].is_mutating else response.to_text()

    def check_fingerprints(self, entry: RecordingEntry, trace: CallTrace | None) -> None:
        if not (self.compare_fingerprints and entry.scene_fingerprints and trace):
            return
        if trace.fingerprint_after != entry.scene_fingerprints[1]:
            has_same_start = trace.fingerprint_before == entry.scene_fingerprints[0]
            cause = "This call produced" if has_same_start else "The replay began from"
            self.stop_replay(entry, f"{cause} another scene than the recorded one.", can_resume=True)

    def is_recorded_file_open(self, entry: RecordingEntry) -> bool:
        if entry.file is None:
            return self.is_expected_file_open
        options = CallOptions(is_traced=True)
        response = self.service.call_and_wait(self.client, blender_state.__name__, {"limit": 1}, options=options)
        return is_same_file(response.result.fields.get("file") or "", entry.file)


def run_replay_command(options: Options, path: str) -> None:
    entries = read_recording(path)
    selected_entries = [entry for entry in entries if not options.lines or entry.line_number in options.lines]
    if entries and not selected_entries:
        line_range = f"{entries[0].line_number}-{entries[-1].line_number}"
        raise ToolError(f"Nothing was replayed: --lines selects no call. Those of {path} are on lines {line_range}.")
    with contextlib.closing(start_service(options, quiet=True)) as service, open_shell_client(service) as client:
        client.set_known_identity(None)  # the recording names the file that it expects
        runner = ReplayRunner(service, client, path, starts_at_first_entry=selected_entries[:1] == entries[:1])
        runner.run_entries(selected_entries)


def serve_mcp(options: Options) -> None:
    with contextlib.closing(start_service(options)) as service:
        create_session = functools.partial(McpSession, service, image_directory=options.pictures)
        if options.http is None:
            serve_stdio(create_session(Client()))
        else:
            settings = HttpSettings(options.bind, options.http, get_or_create_http_token(), options.allow_host)
            serve_http(create_session, settings)


def validate_usage(options: Options, command: str, operands: Sequence[str]) -> None:
    """Raise ValueError for an unknown command, a wrong number of operands, or an invalid combination of options."""
    if command not in OPERAND_COUNT_RANGES:
        raise ValueError(f"there is no command {quote_value(command)}")
    min_count, max_count = OPERAND_COUNT_RANGES[command]
    if not min_count <= len(operands) <= max_count:
        valid_range = str(min_count) if min_count == max_count else f"between {min_count} and {max_count}"
        raise ValueError(f"the number of operands of {command!r} must be {valid_range}, got {quote_value(operands)}")
    if (options.open or options.blender) and not (options.headless or options.session):
        raise ValueError("--open and --blender require --headless or --session")
    if options.session and (options.host or options.port):
        raise ValueError("--session starts its own Blender, and cannot be combined with --host or --port")
    if command and options.http is not None:
        raise ValueError(f"--http starts a server, and cannot be combined with {command}")
    if command in ("close", "keep") and not options.session:
        raise ValueError(f"{command} requires --session NAME")
    if options.lines and command != "replay":
        raise ValueError("--lines requires the replay command")
    for directory in options.assets:
        if not os.path.isdir(directory):
            raise ValueError(f"--assets must be a directory, got {directory}")
    options.to_settings()  # which validates --tools


def run_command(options: Options) -> bool:
    """Run the command that `options` names. Return False if a call or a check failed."""
    command, *operands = options.positionals or [""]
    try:
        validate_usage(options, command, operands)
        tool_name = resolve_tool_name(operands[0]) if command == "call" else ""
        arguments = parse_call_arguments(tool_name, operands[1:]) if tool_name else {}
    except ValueError as error:
        build_argument_parser().error(str(error))
    if command == "call":
        return run_call_command(options, tool_name, arguments)
    if command == "doctor":
        return Doctor(ClientConfig(options.client, options.config)).run_checks(options)
    commands: dict[str, Callable[[], None]] = {
        "": lambda: serve_mcp(options),
        "replay": lambda: run_replay_command(options, operands[0]),
        "install": lambda: install_server(options),
        "uninstall": lambda: uninstall_server(ClientConfig(options.client, options.config), options.name),
        "bundle": lambda: write_bundle(os.path.expanduser(operands[0])),
        "sessions": print_sessions,
        "close": lambda: close_session(options.session or ""),
        "keep": lambda: run_session_server(options.session or ""),  # internal: the command of a session process
    }
    commands[command]()
    return True


def main(argv: Sequence[str]) -> int:
    import signal

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # raise KeyboardInterrupt, so that the service is closed
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        return 0 if run_command(parse_options(argv)) else 1
    except (ToolError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
