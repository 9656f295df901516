"""The contract is complete and agrees with itself."""

import dataclasses
import shutil
import subprocess
import sys

import pytest

from ortprobe import contract
from ortprobe.contract import c_api
from ortprobe.contract.c_api import OwnershipRule

FUNCTIONS = contract.functions()
OWNING = ("owned", "counted", "owned-if-null", "owned-async", "block", "block-of-blocks", "block-of-owned")

# Arrays whose size follows from a shape or a type, not from one parameter; and one that is released whole.
UNCOUNTED = {
    ("CreateOpAttr", "data"),
    ("FillSparseTensorBlockSparse", "indices_data"),
    ("FillSparseTensorBlockSparse", "values"),
    ("FillSparseTensorCoo", "values"),
    ("FillSparseTensorCsr", "values"),
    ("ReleaseAvailableProviders", "ptr"),
    ("UseBlockSparseIndices", "indices_data"),
}


def is_callback(parameter):
    return parameter.base.endswith((")", "Fn", "Func", "Function", "Delegate"))


def lacking_rules(function):
    """The pointers that the signature alone leaves in doubt, and that no rule settles."""
    doubtful = {"return"} if "*" in function.returns and not function.returns_status else set()
    for each in function.parameters:
        hands_out_or_takes = each.depth > 1 and (each.direction != "in" or not each.ctype.startswith("const"))
        may_be_kept = is_callback(each) or (each.base == "void" and each.direction != "out")
        if hands_out_or_takes or may_be_kept:
            doubtful.add(each.name)
    if "Release" in function.name:
        doubtful.add(function.parameters[0].name)
    return doubtful - {rule.parameter for rule in function.rules}


def test_every_pointer_in_doubt_has_a_rule():
    assert {name: lacking for name, each in FUNCTIONS.items() if (lacking := lacking_rules(each))} == {}


@pytest.mark.parametrize(
    ("name", "pointer"),
    [
        ("CreateSessionOptions", "options"),
        ("GetErrorMessage", "return"),
        ("Run", "outputs"),
        ("ReleaseValue", "input"),
        ("CreateTensorWithDataAsOrtValue", "p_data"),
        ("SetUserLoggingFunction", "user_logging_function"),
        ("SetGraphInputs", "inputs"),
    ],
)
def test_a_missing_rule_is_noticed(name, pointer):
    others = tuple(rule for rule in FUNCTIONS[name].rules if rule.parameter != pointer)
    assert lacking_rules(dataclasses.replace(FUNCTIONS[name], rules=others)) == {pointer}


def test_every_input_array_has_a_length():
    uncounted = set()
    for function in FUNCTIONS.values():
        lengths = {each.length for each in function.parameters}
        for each in function.parameters:
            is_single = each.depth == 1 and (
                each.base.startswith("Ort") or each.ctype in ("const char*", "void*")
            )
            if (
                each.depth
                and each.direction != "out"
                and not (is_single or each.length or each.name in lengths)
            ):
                uncounted.add((function.name, each.name))
    assert uncounted == UNCOUNTED


def test_rules_and_lengths_name_real_parameters():
    for function in FUNCTIONS.values():
        names = {None, *(each.name for each in function.parameters)}
        assert {each.length for each in function.parameters} <= names, function.name
        assert {name for rule in function.rules for name in (rule.count, rule.holder)} <= names, function.name
        assert len({rule.parameter for rule in function.rules}) == len(function.rules), function.name


def test_rules_have_what_their_kind_needs():
    for function in FUNCTIONS.values():
        for rule in function.rules:
            if rule.ownership in OWNING:
                assert rule.resource in contract.release_functions(), (function.name, rule)
            if rule.ownership.startswith(("consumed", "released", "table")):
                assert rule.resource, (function.name, rule)
            if rule.ownership.startswith(("owned-", "block-of-", "consumed-if")):
                assert rule.count, (function.name, rule)
            if rule.ownership == "kept":
                assert rule.holder, (function.name, rule)


def test_each_resource_has_one_release_function():
    released = [rule.resource for f in FUNCTIONS.values() for rule in f.rules if rule.ownership == "released"]
    assert sorted(released) == sorted(contract.release_functions())


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("GetAllocatorWithDefaultOptions", OwnershipRule("out", "borrowed", "OrtAllocator")),
        ("KernelContext_GetAllocator", OwnershipRule("out", "owned", "OrtAllocator")),
        ("Run", OwnershipRule("outputs", "owned-if-null", "OrtValue", count="output_names_len")),
        ("GetBoundOutputValues", OwnershipRule("output", "block-of-owned", "OrtValue", count="output_count")),
        ("GetAvailableProviders", OwnershipRule("out_ptr", "owned", "OrtAvailableProviders")),
        ("AllocatorFree", OwnershipRule("p", "released", "allocator-block")),
        ("CreateOpAttr", OwnershipRule("op_attr", "owned", "OrtOpAttr")),
        ("RegisterCustomOpsLibrary", OwnershipRule("library_handle", "os-handle", even_on_failure=True)),
        ("CreateIoBinding", OwnershipRule("session", "kept", "OrtSession", holder="out")),
        ("GetEpApi", OwnershipRule("return", "table", "OrtEpApi")),
    ],
)
def test_rules_are_read_in_full(name, rule):
    assert rule in FUNCTIONS[name].rules


def test_tables_only_grow_and_names_are_unique():
    tables = contract.tables()
    assert tables[0].name == "OrtApi"
    assert len(FUNCTIONS) == sum(len(table.functions) for table in tables)
    for table in tables:
        assert list(table.slots) == list(range(min(table.slots), max(tables[0].slots) + 1))
        assert list(table.slots.values()) == sorted(table.slots.values())


def test_a_function_dates_from_the_first_table_that_holds_its_slot():
    names = ("ReleaseCustomOpDomain", "GetDenotationFromTypeInfo", "RunAsync", "CompileModel", "GetOpSchema")
    assert [FUNCTIONS[name].since for name in names] == [1, 2, 16, 22, 25]


@pytest.mark.parametrize(
    ("file", "row", "message"),
    [
        ("ownership.tsv", "CreateNothing\tout\towned", "unknown functions: CreateNothing"),
        ("ownership.tsv", "IsTensor\tvalu\tinput", "IsTensor lacks or misnames 'valu'"),
        ("ownership.tsv", "IsTensor\tvalue\tstolen", "unknown ownership 'stolen'"),
        ("corrections.tsv", "IsTensor\tvalu\tin", "IsTensor lacks or misnames 'valu'"),
    ],
)
def test_a_misspelt_row_is_refused(tmp_path, monkeypatch, file, row, message):
    copy = shutil.copytree(contract.cdefs_directory(), tmp_path / "cdefs")
    with open(copy / file, "a") as rows:
        print(row, file=rows)
    monkeypatch.setattr(c_api, "cdefs_directory", lambda: copy)
    with pytest.raises(ValueError, match=message):
        c_api.tables.__wrapped__()


def test_the_build_can_read_the_contract_with_the_standard_library_alone():
    package = contract.cdefs_directory().parent
    package = package if package.name == "ortprobe" else package / "ortprobe"
    code = """if True:
        import sys, types
        sys.modules["ortprobe"] = types.ModuleType("ortprobe")
        sys.modules["ortprobe"].__path__ = [sys.argv[1]]
        sys.modules["tomllib"] = None
        from ortprobe import contract
        print(contract.release_functions()["OrtEnv"])
    """
    output = subprocess.check_output([sys.executable, "-I", "-S", "-c", code, package], text=True)
    assert output == "ReleaseEnv\n"
