import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch

import guarded
from guarded.files.faults import container

SAMPLES = Path(__file__).parent / "samples"
SAMPLE = SAMPLES / "version1.guarded"
MANIFEST = "guarded-fault.json"


def edited(tmp_path, edit, compression=zipfile.ZIP_STORED):
    path = tmp_path / "edited.guarded"
    with zipfile.ZipFile(SAMPLE) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in reversed(old.namelist()):
            content = old.read(name)
            if name == MANIFEST:
                edit(manifest := json.loads(content))
                content = json.dumps(manifest)
            new.writestr(name, content)
    return path


def nodes(manifest):
    return [node for graph in manifest["record"]["graphs"] for node in graph["nodes"]]


def sqrt_node(manifest):
    return next(node for node in nodes(manifest) if node.get("target") == "aten.sqrt.default")


@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
def test_each_format_version_still_replays_without_its_script(version):
    saved = guarded.load_fault(SAMPLES / f"version{version}.guarded")
    fault = saved.replay()
    assert (fault.phase, fault.kind, fault.op, fault.exact) == ("backward", "inf", "sqrt", True)
    assert (fault.module, fault.module_type) == ("2", "Pool")
    assert "model.py:10   return torch.sqrt(kept).sum()" in str(fault)
    assert saved.inputs()["kept"].shape == (2, 4)
    assert (saved.inputs()["kept"] == 0).any()


def test_a_file_that_was_packed_again_opens(tmp_path):
    path = edited(tmp_path, lambda manifest: None, zipfile.ZIP_DEFLATED)
    assert guarded.load_fault(path).replay().op == "sqrt"


def test_changing_the_inputs_does_not_change_the_saved_fault():
    saved = guarded.load_fault(SAMPLE)
    saved.inputs()["kept"].fill_(1)
    assert (saved.inputs()["kept"] == 0).any()


def test_a_fault_that_does_not_recur_is_not_passed_off_as_replayed(tmp_path):
    path = edited(tmp_path, lambda m: sqrt_node(m).update(target="aten.cos.default"))
    with pytest.raises(RuntimeError, match="did not recur"):
        guarded.load_fault(path).replay()


@pytest.mark.parametrize(
    "target",
    [
        "os.getcwd",
        "builtins.print",
        "operator.call",
        "operator.attrgetter",
        "torch.load",
        "aten.save.default",
        "aten.from_file.default",
        "aten._print.default",
        "aten._reshape_alias.default",
        "aten.__class__.__init__",
        "aten.sqrt.__call__",
        "prims.inductor_random.default",
        "c10d.barrier.default",
        "aten.from_a_later_torch.default",
    ],
)
def test_only_known_operators_are_accepted(tmp_path, target):
    path = edited(tmp_path, lambda m: sqrt_node(m).update(target=target))
    with pytest.raises(ValueError, match=f"asks for '{target}', which is not a known operator"):
        guarded.load_fault(path)


@pytest.mark.parametrize("op", ["call_method", "call_module"])
def test_methods_and_modules_are_never_called(tmp_path, op):
    with pytest.raises(ValueError, match="not a known operator"):
        guarded.load_fault(edited(tmp_path, lambda m: sqrt_node(m).update(op=op)))


def test_names_in_a_file_are_never_written_into_code(tmp_path):
    def add_odd_nodes(manifest):
        odd = "not python ("
        manifest["record"]["graphs"][0]["nodes"][-1:-1] = [
            {"name": odd, "op": "get_attr", "target": "__class__.__init__", "value": 1, "meta": {}},
            {
                "name": "sum )",
                "op": "call_function",
                "target": "operator.add",
                "args": [{"node": odd}, 1],
                "meta": {},
            },
        ]

    assert guarded.load_fault(edited(tmp_path, add_odd_nodes)).replay().op == "sqrt"


def test_a_file_cut_anywhere_says_so(tmp_path):
    whole, path = SAMPLE.read_bytes(), tmp_path / "cut.guarded"
    for length in (*range(2, len(whole), 211), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            guarded.load_fault(path)


def test_a_changed_byte_is_an_error_or_harmless(tmp_path):
    whole, path, errors = SAMPLE.read_bytes(), tmp_path / "changed.guarded", 0
    expected = guarded.load_fault(SAMPLE).inputs()["kept"]
    for position in range(0, len(whole), 37):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 255]) + whole[position + 1 :])
        try:
            saved = guarded.load_fault(path)
        except container.FaultFileError:
            errors += 1
        else:
            assert torch.equal(saved.inputs()["kept"], expected)
    assert errors > 50


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.pop("fault"),
        lambda m: m.update(version="one"),
        lambda m: m["fault"].update(phase="sideways"),
        lambda m: m["record"].update(sink=[99, 0]),
        lambda m: m.update(source_lines=[["train.py", 1.5, ""]]),
        lambda m: m.update(source_lines=[[["train.py"], 1, ""]]),
        lambda m: next(t for t in m["tensors"] if "data" in t).update(stored_shape=[2**40]),
        lambda m: sqrt_node(m).update(args=[{"node": "missing"}]),
    ],
)
def test_a_manifest_of_the_wrong_shape_is_damage(tmp_path, edit):
    with pytest.raises(ValueError, match=r"edited\.guarded is damaged"):
        guarded.load_fault(edited(tmp_path, edit))


def test_a_newer_file_says_to_upgrade(tmp_path):
    path = edited(tmp_path, lambda m: m.update(version=container.VERSION + 1))
    with pytest.raises(ValueError, match=r"newer than this guarded reads .* upgrade"):
        guarded.load_fault(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.touch(), "it is empty"),
        (lambda path: torch.save({"weight": torch.ones(2)}, path), "checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "pickle"),
        (lambda path: path.write_text('{"format":"guarded.runlog"}'), "guarded report"),
        (lambda path: path.write_text("hello"), "fault_dir"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(tmp_path, write, message):
    write(path := tmp_path / "foreign")
    with pytest.raises(ValueError, match=f"not a fault file: .*{message}"):
        guarded.load_fault(path)


def test_probes_that_name_no_node_are_damage(tmp_path):
    sample = Path(__file__).parent / "samples" / "version1.guarded"
    with zipfile.ZipFile(sample) as old, zipfile.ZipFile(tmp_path / "x", "w") as new:
        manifest = json.loads(old.read("guarded-fault.json"))
        for probe in (probe for graph in manifest["record"]["graphs"] for probe in graph["probes"]):
            probe[0] = "no_such_node"
        new.writestr("guarded-fault.json", json.dumps(manifest))
        for name in old.namelist()[1:]:
            new.writestr(name, old.read(name))
    with pytest.raises(ValueError, match="is damaged"):
        guarded.load_fault(tmp_path / "x").replay()


def test_a_replay_keeps_the_operator_of_a_loss_in_the_users_loop(tmp_path):
    faults = []
    backend = guarded.backend(inner="aot_eager", fault_dir=tmp_path, on_fault=faults.append)
    loss = (torch.compile(torch.nn.Linear(4, 4), backend=backend)(torch.ones(4)) - 50).log()
    guarded.probe_loss(loss.square().sum()).backward()
    again = guarded.load_fault(min(tmp_path.glob("*.guarded"))).replay()
    assert (again.op, again.line) == (faults[0].op, faults[0].line) == ("log", None)
    assert dict(again.details)["why"] == dict(faults[0].details)["why"]


def test_a_fault_from_detect_anomaly_replays_from_its_file(tmp_path):
    weight = torch.tensor([-1.0, 2.0], requires_grad=True)
    with pytest.raises(guarded.NonFiniteError), guarded.detect_anomaly(fault_dir=tmp_path):
        weight.log().sum().backward()
    saved = guarded.load_fault(min(tmp_path.glob("*.guarded")))
    assert (saved.replay().op, *(v.tolist() for v in saved.inputs().values())) == ("log", [-1, 2])
