"""Several processes on gloo over the loopback interface, and a killed process."""

import json
import multiprocessing
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from wsod_fss.apis import WeakDetInferencer, evaluate, train
from wsod_fss.apis.jobs import label_photos
from wsod_fss.cli.main import main
from wsod_fss.models import SmallCNN
from wsod_fss.serialization.saved_model import SavedModel

FLAGS = ["--device", "cpu", "--precision", "fp32"]


def create_rendezvous_environment():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}


def run_forked(arguments, environments):
    """Run a command once for each environment. Forking saves each process its imports."""

    def run(environment):
        os.environ.update(environment)
        torch.set_num_threads(1)  # The parent's OpenMP threads do not survive the fork.
        os._exit(main(list(map(str, arguments))))

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run, args=[item]) for item in environments]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=120)
        process.kill()
    return [process.exitcode for process in processes]


def run_two_ranks(*arguments, names=("RANK", "LOCAL_RANK", "WORLD_SIZE")):
    shared = create_rendezvous_environment()
    environments = [shared | dict(zip(names, (rank, rank, "2"), strict=True)) for rank in "01"]
    assert run_forked([*arguments, *FLAGS], environments) == [0, 0]


def test_two_nodes_train_on_one_cache_like_one_process(
    run_command, project_root, synthetic_root, load_tiny_config, tmp_path
):
    save_file(SmallCNN().state_dict(), tmp_path / "weights.safetensors")
    options = {
        "model.pretrained": str(tmp_path / "weights.safetensors"),
        "model.freeze_backbone": True,
        "model.cache_features": True,
        "model.stage_start_ratios": (1, 1),  # Later stages average over each rank's own boxes.
        "train_dataloader.dataset.proposals.type": "SelectiveSearch",
        "train_dataloader.dataset.proposals.mode": "single",
    }
    flags = [*FLAGS, "--data-root", synthetic_root, "--work-dir", tmp_path / "run", "--limit", 8]
    flags += ["--max-iters", 4, "--batch-size", 2, "--cfg-options"]
    flags += [f"{key}={value}" for key, value in options.items()]
    environment = create_rendezvous_environment()
    environment |= {"PORT": environment["MASTER_PORT"], "NNODES": "2"}

    def run_node(rank):
        command = [project_root / "tools/dist_train.sh", "wccn_demo.py", 1, *flags]
        run_command(*command, env=environment | {"NODE_RANK": rank}, timeout=200)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_node, "01"))
    flags = {"max_iters": 4, "batch_size": 4, "limit": 8, "precision": "fp32", "options": options}
    expected = SavedModel.open(train(load_tiny_config("wccn_demo.py", "single", **flags)))
    actual = SavedModel.open(tmp_path / "run/model")
    assert actual.metadata["trained_on"] == expected.metadata["trained_on"]
    torch.testing.assert_close(actual.weights, expected.weights, atol=1e-4, rtol=0)


def test_two_ranks_share_a_pseudo_label_pass_and_read_model_wrapper_cfg(
    project_root, synthetic_root, monkeypatch, tmp_path
):
    initialize = torch.nn.parallel.DistributedDataParallel.__init__

    def record_bucket_size(self, **keywords):
        (tmp_path / f"bucket_{keywords['bucket_cap_mb']}").touch()
        initialize(self, **keywords)

    monkeypatch.setattr(torch.nn.parallel.DistributedDataParallel, "__init__", record_bucket_size)
    config = tmp_path / "config.py"
    config.write_text(
        f"_base_ = {str(project_root / 'configs/wccn_demo.py')!r}\n"
        "head = dict(_delete_=True, type='VotingProposalHead', hidden_channels=8)\n"
        "model = dict(freeze_backbone=True, object_threshold=0.5, proposal_head=head)\n"
        "refiner = dict(type='CAMPseudoLabelRefiner')\n"
        "custom_hooks = [dict(type='PseudoLabelHook', refiner=refiner)]\n"
        "model_wrapper_cfg = dict(bucket_cap_mb=7)\n"
    )
    flags = ["--data-root", synthetic_root, "--work-dir", tmp_path, "--limit", 7, "--max-iters", 4]
    run_two_ranks("train", config, *flags, "--batch-size", 2, "--launcher", "pytorch")
    assert (tmp_path / "bucket_7").exists()
    (directory,) = tmp_path.glob("pseudo_labels/*")  # Both ranks had the same weights.
    assert len([path for path in directory.rglob("*") if path.is_file()]) == 7


def test_two_ranks_score_like_one(demo_detector, synthetic_root, load_tiny_config, tmp_path):
    flags = ["--data-root", synthetic_root, "--work-dir", tmp_path, "--limit", 13]
    run_two_ranks("test", "wccn_demo.py", demo_detector, *flags, "--launcher", "pytorch")
    actual = json.loads((tmp_path / "metrics.json").read_text())
    expected = evaluate(load_tiny_config("wccn_demo.py", precision="fp32", limit=13), demo_detector)
    assert expected["mAP"] > 0
    for key in ("mAP", "CorLoc", "mask_mIoU", "per_class"):
        assert actual[key] == pytest.approx(expected[key], abs=0.01)


def test_slurm_tasks_count_no_episode_twice(synthetic_root, load_tiny_config, tmp_path):
    config = load_tiny_config("brinet_demo.py", precision="fp32", limit=7, batch_size=2)
    model, names = train(config), ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS")
    flags = ["--data-root", synthetic_root, "--limit", 7, "--launcher", "slurm"]
    run_two_ranks("test", "brinet_demo.py", model, *flags, names=names)
    actual = json.loads((tmp_path / "run/metrics.json").read_text())
    assert actual["FB-IoU"] == pytest.approx(evaluate(config, model)["FB-IoU"], abs=1e-3)


def test_detect_on_two_ranks_writes_what_one_process_does(demo_detector, synthetic_root, tmp_path):
    (images := tmp_path / "images").mkdir()
    for path in sorted(synthetic_root.glob("VOC2012/JPEGImages/val_*"))[:7]:
        (images / path.name).write_bytes(path.read_bytes())
    flags = ["--model", demo_detector, "--out", tmp_path / "two", "--score-thr", 0.01]
    run_two_ranks("detect", images, *flags)
    inferencer = WeakDetInferencer(demo_detector, device="cpu", precision="fp32", score_thr=0.01)
    label_photos(inferencer, images, tmp_path / "one")
    two, one = (json.loads((tmp_path / x / "predictions.json").read_text()) for x in ("two", "one"))
    assert two["images"] == one["images"] and len(one["annotations"]) >= 7
    for actual, expected in zip(two["annotations"], one["annotations"], strict=True):
        assert actual["image_id"] == expected["image_id"]
        assert actual["bbox"] == pytest.approx(expected["bbox"], abs=0.1)


def test_a_run_killed_while_saving_resumes_to_the_same_weights(
    synthetic_root, have_same_weights, monkeypatch, tmp_path
):
    write_bytes = Path.write_bytes

    def write_until_killed(path, content):
        if (tmp_path / "run/iter_2.pth").exists():
            write_bytes(path, content[:99])
            os.kill(os.getpid(), signal.SIGKILL)
        return write_bytes(path, content)

    flags = {"data_root": synthetic_root, "max_iters": 4, "limit": 4, "batch_size": 2}
    command = ["train", "wccn_demo.py", *FLAGS, "--work-dir", tmp_path / "run"]
    command += [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
    command += ["--cfg-options", "default_hooks.checkpoint.interval=1"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_killed)
        assert run_forked(command, [{}]) == [-signal.SIGKILL]
    assert not (tmp_path / "run/model").exists()
    assert run_forked([*command, "--resume"], [{}]) == [0]
    assert run_forked([*command, "--work-dir", tmp_path / "expected"], [{}]) == [0]
    assert have_same_weights(tmp_path / "run/model", tmp_path / "expected/model")
