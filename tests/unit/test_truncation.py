"""Response truncation, and the formatting of values for messages."""

import json

import pytest

pytestmark = pytest.mark.version_independent


@pytest.fixture
def truncator(server_module):
    return server_module.ResponseTruncator()


def measure_json(value):
    return len(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def test_long_result_is_truncated_and_counted(server_module, truncator):
    fields = {"numbers": list(range(10**5)), "invalid": float("nan")}
    result = truncator.finalize_result(server_module.ToolResult(fields), "Ask again.")
    assert 20_000 < len(server_module.RpcResponse(result).to_text()) <= 24_000
    assert result.fields["invalid"] == "nan"
    assert result.fields["cut"] == {"numbers": f"{len(result.fields['numbers'])} of 100000 shown", "rest": "Ask again."}


def test_short_result_only_loses_duplicate_warnings(server_module, truncator):
    result = truncator.finalize_result(server_module.ToolResult({"name": "Cube"}, "png", ["b", "a", "b"]), "Ask again.")
    assert result == ({"name": "Cube"}, "png", ["b", "a"])


def test_response_limit_holds_with_many_long_fields_and_warnings(server_module, truncator):
    fields = {f"field_{index}" * 20: "x" * 9000 for index in range(20)}
    warnings = [f"Warning {index}" for index in range(5000)]
    result = truncator.finalize_result(server_module.ToolResult(fields, warnings=warnings), "Ask again.")
    assert len(server_module.RpcResponse(result).to_text()) <= 24_000
    assert result.fields["cut"]["warnings"] == f"{len(result.warnings)} of 5000 shown"


def test_truncate_middle_keeps_both_ends(server_module):
    text = "a" * 500 + "z" * 500
    assert server_module.truncate_middle(text, 1000) == text
    assert server_module.truncate_middle(text, 150) == "a" * 50 + "\n[900 characters cut]\n" + "z" * 50


def test_text_limit_includes_json_escapes(truncator):
    truncated = truncator.truncate("\0" * 200 + "x" * 5000 + "\0" * 200, 500)
    assert measure_json(truncated) <= 500
    assert truncated[0] == truncated[-1] == "\0"


@pytest.mark.parametrize(("max_chars", "expected"), [(3, []), (4, [10]), (9, [10, 20]), (10, [10, 20, 30])])
def test_take_within_length_counts_brackets_and_commas(server_module, max_chars, expected):
    assert server_module.take_within_length([10, 20, 30], max_chars) == expected


def test_record_keeps_small_fields_and_field_order(truncator):
    truncated = truncator.truncate({"log": "x" * 5000, "name": "Cube", "rows": list(range(5000))}, 1000, "result")
    assert list(truncated) == ["log", "name", "rows"]
    assert truncated["name"] == "Cube"
    assert measure_json(truncated) <= 1000
    assert set(truncator.counts) == {"result.log", "result.rows"}


def test_large_dict_loses_whole_entries(truncator):
    table = {f"key_{index}": [index] * 5 for index in range(100)}
    truncated = truncator.truncate(table, 300, "table")
    assert 0 < len(truncated) < 100
    assert list(truncated.items()) == list(table.items())[: len(truncated)]
    assert truncator.counts == {"table": (len(truncated), 100)}


def test_oversized_first_item_is_truncated_instead_of_omitted(truncator):
    assert truncator.truncate([[1] * 100, [2]], 13, "rows") == [[1] * 5]
    assert truncator.counts == {"rows[0]": (5, 100), "rows": (1, 2)}


def test_repeated_truncation_reports_the_original_total(truncator):
    truncator.take_first(truncator.take_first(range(1000), 100, "names"), 10, "names")
    assert truncator.counts == {"names": (10, 1000)}


def test_quote_value_limits_length(server_module):
    assert server_module.quote_value("Cube") == "'Cube'"
    assert server_module.quote_value("x" * 100, 10) == "'xxxxxx..."


@pytest.mark.parametrize(("names", "expected"), [("", ""), ("ab", "'a', 'b'"), ("abcde", "'a', 'b' and 3 more")])
def test_summarize_names_counts_the_remainder(server_module, names, expected):
    assert server_module.summarize_names(list(names), 2) == expected


def test_format_error_handles_an_unprintable_exception(server_module):
    class UnprintableError(Exception):
        def __str__(self):
            raise ValueError

    assert server_module.format_error(KeyError("name"), 100) == "KeyError: 'name'"
    assert server_module.format_error(UnprintableError(), 100) == "UnprintableError"


def test_cut_sums_similar_paths_and_omits_none(server_module, truncator):
    for index in range(40):
        truncator.record_truncation(f"Part.{index:03}.vertex_groups", 40, 90)
        truncator.record_truncation(f"Rig{index}.bones", 1, 2)
    truncator.record_truncation("objects", 20, 40)
    assert truncator.finalize_result(server_module.ToolResult({}), "Ask again.").fields["cut"] == {
        "Part.0*.vertex_groups": "1600 of 3600 shown in 40 fields",
        "Rig*.bones": "40 of 80 shown in 40 fields",
        "objects": "20 of 40 shown",
        "rest": "Ask again.",
    }


@pytest.mark.parametrize("template", ["result.{0}", "a{0}.b{0}", "field{0}", "{0}" + "long" * 500, "line\n{0}.\n{0}"])
def test_cut_stays_small_and_counts_every_item(truncator, template):
    for index in range(500):
        truncator.record_truncation(template.format(index), 1, 3)
    descriptions = truncator.describe_truncations()
    assert measure_json(descriptions) <= 1200
    assert sum(int(text.split()[2]) for text in descriptions.values()) == 1500
