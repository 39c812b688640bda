"""Each way to start a run, against its real counterpart."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import time
import tomllib
from pathlib import Path

import pytest
import yaml

from loratrain.launch import node
from loratrain.launch.bench import link

import helpers
from helpers import MISHAP, ROOT, curve, launch, result, words
from services import free_ports, last_step, started, wait_until

pytestmark = pytest.mark.services
needs_root = pytest.mark.skipif(not link.is_possible(), reason="network namespaces need root and iproute2")
PACE = ["--plugins", ROOT / "tests" / "pace.py"]
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=64000 Gres=gpu:1
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""


@pytest.fixture
def unbroken(tiny):
    """Settings of 12 steps in train.yaml, and the losses that one process has with them."""
    settings = {"model": {"name": str(tiny[1])}, "data": {"path": str(tiny[3])}, "max_steps": 12, "batch_size": 4}
    Path("train.yaml").write_text(yaml.safe_dump(settings | {"device": "cpu", "save_every": 4}))
    return pytest.approx(curve(helpers.train_here("--config", "train.yaml", "output_dir=unbroken"), "loss"), rel=1e-4)


@needs_root
def test_the_documented_torchrun_command_on_two_hosts_with_their_own_disks(unbroken, tmp_path):
    (documented,) = re.findall(r"GLOO_SOCKET_IFNAME=.*torchrun.*\n.*", (ROOT / "docs" / "launching.md").read_text())
    Path("disk").mkdir()
    with link.two_sites() as sites, contextlib.ExitStack() as stack:
        nodes = []
        for number, site in enumerate(sites):
            Path(f"disk-{number}").mkdir()
            shutil.copy("train.yaml", f"disk-{number}")
            command = documented.replace("eth0", link.DEVICE).replace("10.0.0.1", sites[0].address)
            command = command.replace("node-rank 0", f"node-rank {number}").replace("node 8", "node 1")
            command = command.replace("train.py", shlex.quote(str(ROOT / "train.py")))
            script = f"mount --bind disk-{number} disk && cd disk && exec env LORATRAIN_CACHE=cache {command}"
            nodes.append(stack.enter_context(started(*site.inside(), "bash", "-c", script, log=f"{number}.log")))
        assert [node.wait(300) for node in nodes] == [0, 0], Path("0.log").read_text()
    (run,) = Path("disk-0/runs").iterdir()
    assert (curve(run, "loss"), result(run)["ranks"]) == (unbroken, 2)
    assert sorted(path.name for path in Path("disk-1").iterdir()) == ["cache", "train.yaml"]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a command on a cluster of two nodes. Its daemons listen on every interface, so they get a namespace."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=socket.gethostname().partition(".")[0], folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu0\n")
    (folder / "gpu0").symlink_to("/dev/null")
    with link.two_sites() as sites, contextlib.ExitStack() as stack:
        inside = ["nsenter", f"--net=/run/netns/{sites[0].namespace}", "env", f"SLURM_CONF={folder}/slurm.conf"]
        inside += ["LORATRAIN_MASTER=127.0.0.1"]

        def run(*command):
            return launch(*inside, *command)

        run("mungekey", "--create", "--keyfile", folder / "key")
        files = [f"--{name}={folder}/{file}" for name, file in (("key-file", "key"), ("socket", "munge.sock"))]
        files += [f"--{name}-file={folder}/munge.{name}" for name in ("pid", "seed", "log")]
        stack.enter_context(started("munged", "--foreground", "--force", *files, log=folder / "log"))
        wait_until((folder / "munge.sock").exists)
        for daemon in ("slurmctld -D", "slurmd -D -N n1", "slurmd -D -N n2"):
            stack.enter_context(started(*inside, *daemon.split(), log=folder / "log"))
        wait_until(lambda: run("sinfo", "--noheader", "--format", "%D %t").stdout.strip() == "2 idle")
        yield run
        run("scancel", "--partition", "all", "--full", "--signal", "KILL")


@needs_root
def test_slurm_requeues_a_two_node_job_at_its_time_limit_and_the_curve_goes_on(slurm, unbroken):
    """SLURM looks at the time every 30 seconds. The limit is lowered once training is under way."""
    Path("slow").touch()
    flags = ["--config", "train.yaml", "--output-dir", "run", *PACE, "--pace.seconds", 5]
    job = slurm("sbatch", "--parsable", "--nodes", 2, ROOT / "launch" / "slurm.sbatch", *flags).stdout.strip()
    log = Path(f"slurm-{job}.out")
    wait_until(lambda: last_step("run") >= 1)
    assert slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5").returncode == 0
    wait_until(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", job).stdout)
    assert result("run")["status"] == "preempted"
    Path("slow").unlink()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job).stdout, 200)
    assert re.search("Restarts=1 .*ExitCode=0:0", slurm("scontrol", "show", "job", job).stdout)
    assert (curve("run", "loss"), result("run")["ranks"]) == (unbroken, 2)
    assert "Resuming from" in log.read_text()
    assert "Traceback" not in log.read_text()


@needs_root
def test_scancel_saves_and_does_not_requeue(slurm, tiny):
    Path("slow").touch()
    flags = [*tiny, "--device", "cpu", "--ranks", 2, "--max-steps", 99, *PACE, "--pace.seconds", 2]
    job = slurm("sbatch", "--parsable", ROOT / "launch" / "slurm.sbatch", *flags).stdout.strip()
    wait_until(lambda: last_step("run") >= 1)
    slurm("scancel", job)
    wait_until(lambda: "JobState=CANCELLED" in slurm("scontrol", "show", "job", job).stdout)
    assert (result("run")["status"], helpers.saved_steps("run")) == ("preempted", [result("run")["step"]])


@needs_root
def test_slurm_runs_a_grid_as_an_array_and_its_exit_codes_tell_the_truth(slurm, tiny):
    script, flags = ROOT / "launch" / "slurm.sbatch", [*tiny, "--device", "cpu"]
    Path("sweep.yaml").write_text("method: grid\nparameters: {lora.r: {values: [2, 4]}}")
    assert slurm("sbatch", "--wait", "--array", "0-1", script, "sweep.yaml", *flags).returncode == 0
    trials = json.loads(Path("run/ranking.json").read_text())["trials"]
    assert sorted(trial["settings"]["lora.r"] for trial in trials if trial["score"]) == ["2", "4"]
    # The folder's result.json says finished, but of another run.
    refused = slurm("sbatch", "--wait", script, *flags, "--ranks", 2, "--output-dir", "run/trial-000")
    assert refused.returncode == 2
    assert "Traceback" not in Path(f"slurm-{refused.stdout.split()[-1]}.out").read_text()


def test_a_killed_rank_is_a_failure_though_the_others_save(tiny):
    done = launch(
        "loratrain", "launch", "--ranks", 2, *tiny, "--plugins", MISHAP, "mishap.what=SIGKILL", "mishap.step=2"
    )
    assert done.returncode == 1, done.stdout


def children(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def test_a_node_that_finishes_after_the_first_has_gone_shows_no_traceback(tiny):
    """torchrun's exit barrier lets node 0 take the store away too early, now and then. Here it always does."""
    (port,) = free_ports(1)
    command = ["loratrain", "launch", "--nodes", 2, "--master", f"127.0.0.1:{port}", *tiny, "--device", "cpu"]
    command += ["--max-steps", 1, "--plugins", ROOT / "tests" / "linger.py"]
    with (
        started(*command, "--node-rank", 0, log="0.log") as first,
        started(*command, "--node-rank", 1, log="1.log") as last,
    ):
        wait_until(lambda: Path("lingering").exists() and "Trained 1 step" in Path("0.log").read_text())
        wait_until(lambda: not any(map(children, children(first.pid))))  # torchrun's rank has ended
        time.sleep(1)  # for it to enter the barrier, where it hears no signal
        first.terminate()
        assert first.wait(60) == 75
        Path("lingering").unlink()
        assert last.wait(60) == 0
    assert not re.search("Traceback|frame #|Connection", Path("1.log").read_text())


@pytest.mark.parametrize("day", ["101", "1231"])
def test_a_closed_store_is_recognised_in_any_month(day):
    warning = f"[W{day} 02:11:26.326492451 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=3)"
    assert node.is_torchrun_trace([warning, "frame #0: c10::Error::Error"])


def test_kubernetes_accepts_the_manifests_under_its_strictest_pod_policy():
    ports = free_ports(3)
    client, peer = (f"http://127.0.0.1:{port}" for port in ports[:2])
    subprocess.run(["openssl", "genrsa", "-out", "key", "2048"], check=True)
    Path("tokens").write_text("token,admin,1,system:masters\n")
    etcd = (
        f"etcd --data-dir etcd --listen-client-urls {client} --advertise-client-urls {client} --listen-peer-urls {peer}"
    )
    server = (
        f"kube-apiserver --etcd-servers {client} --secure-port {ports[2]} --cert-dir certs --token-auth-file tokens"
    )
    server += " --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none"
    server += " --service-account-key-file key --service-account-signing-key-file key"
    server += " --service-account-issuer https://localhost --service-cluster-ip-range 10.0.0.0/24"
    kubectl = f"kubectl --server https://127.0.0.1:{ports[2]} --certificate-authority certs/apiserver.crt --token token"
    kubectl = [*kubectl.split(), "--kubeconfig", os.devnull, "--cache-dir", "cache"]
    with started(*etcd.split(), log="etcd.log"), started(*server.split(), log="server.log") as running:
        label = ["label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"]
        wait_until(lambda: launch(*kubectl, *label).returncode == 0)
        apply = [*kubectl, "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename"]
        done = launch(*apply, ROOT / "launch" / "kubernetes")
        assert (done.returncode, done.stdout.count("created")) == (0, 5), done.stdout
        for right, wrong in (("0 2 * * 0", "0 25 * * 0"), ("runAsUser: 1000", "runAsUser: 0")):
            Path("wrong.yaml").write_text((ROOT / "launch/kubernetes/cronjob.yaml").read_text().replace(right, wrong))
            assert launch(*apply, "wrong.yaml").returncode
        running.kill()


def pod(manifest, job_name, index=0, port=0):
    """Starts the manifest's own command as the kubelet would, with its volumes under this folder."""
    *_, found = yaml.safe_load_all((ROOT / "launch" / "kubernetes" / manifest).read_text())
    (container,) = found["spec"].get("jobTemplate", found)["spec"]["template"]["spec"]["containers"]
    variables = {item["name"]: item.get("value", job_name) for item in container["env"]}
    variables["JOB_COMPLETION_INDEX"] = str(index)

    def local(text):
        text = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], text)
        text = text.replace(f"{job_name}-0.loratrain-nodes:29500", f"127.0.0.1:{port}")
        text = text.replace("--device=cuda", "--device=cpu")
        return re.sub("/config/|/(?=data/)", "", text)

    environment = os.environ | {name: local(value) for name, value in variables.items()}
    return started(*map(local, container["command"] + container["args"]), log=f"pod-{index}.log", env=environment)


def test_the_manifests_own_commands_train_stop_and_resume(unbroken):
    Path("slow").touch()
    Path("train.yaml").write_text(f"{Path('train.yaml').read_text()}plugins: ['{PACE[1]}']\npace: {{seconds: 1}}")
    with pod("cronjob.yaml", "loratrain-1") as first:
        wait_until(lambda: last_step("data/runs/loratrain-1") >= 1)
        first.terminate()
        assert first.wait(60) == 75
    Path("slow").unlink()
    with pod("cronjob.yaml", "loratrain-1") as second:
        assert second.wait(200) == 0
    assert "Resuming from" in Path("pod-0.log").read_text()
    assert curve("data/runs/loratrain-1", "loss") == unbroken

    Path("slow").touch()
    for status, port in zip((75, 0), free_ports(2), strict=True):
        with pod("job.yaml", "nodes", 0, port) as one, pod("job.yaml", "nodes", 1, port) as other:
            if status:  # one pod is evicted, and both save and stop
                wait_until(lambda: last_step("data/runs/nodes") >= 1)
                other.terminate()
            assert (one.wait(200), other.wait(200)) == (status, status)
        Path("slow").unlink(missing_ok=True)
    assert (curve("data/runs/nodes", "loss"), result("data/runs/nodes")["ranks"]) == (unbroken, 2)


def test_airflow_validates_trains_and_evaluates_and_a_retry_resumes(unbroken, chats, tmp_path):
    data = shutil.copy(chats, tmp_path / "a b; $(false) `false` '.jsonl")
    mishap = {"what": "SIGKILL", "step": 7, "after_save": 4, "once": str(tmp_path / "killed")}
    settings = yaml.safe_load(Path("train.yaml").read_text()) | {"plugins": [str(MISHAP)], "mishap": mishap, "data": {}}
    Path("train.yaml").write_text(yaml.safe_dump(settings))
    Path("home/dags").mkdir(parents=True)
    shutil.copy(ROOT / "launch" / "airflow_dag.py", "home/dags")
    variables = {"CONFIG": tmp_path / "train.yaml", "RUNS": tmp_path / "runs", "DATA": data}
    environment = os.environ | {f"AIRFLOW_VAR_LORATRAIN_{name}": str(value) for name, value in variables.items()}
    environment |= {"AIRFLOW_HOME": str(tmp_path / "home"), "AIRFLOW__CORE__LOAD_EXAMPLES": "False"}
    for command in ("db migrate", "dags test loratrain"):
        done = launch("airflow", *command.split(), env=environment)
        assert done.returncode == 0, done.stdout[-5000:]
    (run,) = Path("runs").iterdir()
    assert re.search(r"Resuming from \S+step-000004", done.stdout)
    assert curve(run, "loss") == unbroken
    assert json.loads((run / "evaluation.json").read_text())["loss"] == pytest.approx(curve(run, "val_loss")[-1])


def test_the_dockerfile_passes_hadolint_and_installs_dependencies_before_it_copies_the_code():
    done = launch("hadolint", ROOT / "launch" / "Dockerfile")
    assert done.returncode == 0, done.stdout
    text = (ROOT / "launch" / "Dockerfile").read_text()
    assert text.index("--requirement requirements.txt") < text.index("COPY . .") < text.index("USER 1000")


def test_the_image_gets_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {package.split(".")[1] for package in packages if "." in package}
    assert folders - set(re.findall("(?m)^!(.*)", (ROOT / ".dockerignore").read_text())) == set()


def test_the_notebook_runs(llama, chats, capsys):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "launch" / "notebook.ipynb", 4)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    settings.source += f"\nMODEL, DATA = {words([llama, chats])}"
    nbclient.NotebookClient(notebook, timeout=300).execute()
    preview, training, plot, _, chat = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"][2:]
    assert "<|im_start|>assistant" in "".join(output.text for output in preview)
    assert result("runs/notebook")["status"] == "finished"
    printed = [output.text for output in training if output.output_type == "stream"]
    assert "The result: runs/notebook/adapter" in "".join(printed)
    steps_by_message = [set(re.findall(r"\rstep (\d)/5 [^\r\n]* loss", text)) for text in printed]  # one line, redrawn
    assert set().union(*steps_by_message) == set("12345")
    assert max(map(len, steps_by_message)) < 5, "it must arrive as it is drawn"
    assert "image/png" in plot[0].data
    flags = ["--data.system", "Turn the message into a JSON order.", "--max-tokens", 128, "--prompt"]
    answer = helpers.command(
        capsys, "generate", "runs/notebook", *flags, "Morning! Priya would love three large lemonades."
    )
    assert "".join(output.text for output in chat) == answer
