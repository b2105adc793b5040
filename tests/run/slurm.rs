//! `slurm`, against a mock sbatch and against a real one-node Slurm on loopback.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::durability::{assert_equals_uninterrupted_sweep, create_archive};
use crate::fixture::*;
use crate::server::Fault;

#[test]
fn arguments_reach_sbatch_and_tasks_unexpanded() {
    let directory = TestDirectory::new();
    let special_name = "it's $(touch hacked) 100% \"odd\"";
    directory.write_file(&format!("{special_name}/a.mrc"), create_small_map(0));
    // The mock logs its arguments, and runs the job immediately as task 1.
    let sbatch = "#!/bin/sh\nfor word; do printf '%s\\n' \"$word\" >> calls; done\n\
                  SLURM_ARRAY_TASK_ID=1 sh -c \"${word#--wrap=}\" >&2 && echo '77;cluster'";
    directory.write_file("bin/sbatch", sbatch);
    fs::set_permissions(directory.get_path("bin/sbatch"), fs::Permissions::from_mode(0o755)).unwrap();
    let output = format!("out {special_name}");
    let create_command = |options: &[&str]| {
        let mut command = directory.create_command(&["slurm", "--shards=1", "--sbatch", "-p gpu --comment='a b'"]);
        command.env("PATH", format!("{}:/usr/bin:/bin", directory.get_path("bin").display()));
        command.args(options).args(["run", special_name, "-o", &output]);
        command
    };
    assert_contains(&run_and_assert_status(0, &mut create_command(&["--print", "--max-running=2"])), "--array=1-1%2");
    assert_eq!(directory.list_file_names(""), ["bin", special_name]);

    assert_contains(&run_and_assert_status(0, &mut create_command(&[])), "holds 1 entry: 1 ok");
    let calls = fs::read_to_string(directory.get_path("calls")).unwrap();
    for expected in
        ["-p\ngpu\n--comment=a b\n--array=1-1\n", "--dependency=afterany:77\n", "100%% \"odd\"/slurm/%A_%a.log"]
    {
        assert_contains(&calls, expected);
    }
    assert_eq!(directory.list_file_names(""), ["bin", "calls", special_name, &output]);
}

#[test]
fn invalid_arguments_are_rejected_before_submission() {
    let directory = TestDirectory::new();
    let run_slurm = |status, arguments: &[&str]| {
        run_and_assert_status(status, directory.create_command(&["slurm"]).args(arguments).env("PATH", ""))
    };
    run_slurm(2, &["run", "a.mrc", "--no-such-option"]);
    run_slurm(2, &["run", "a.mrc", "--shard", "1/2"]);
    run_slurm(2, &["--sbatch=--array=1-9", "run", "a.mrc"]);
    run_slurm(2, &["report", "results"]);
    assert_contains(&run_slurm(1, &["run", "absent.csv"]), "absent.csv");
}

/// Submits to a mock sbatch that runs nothing. Returns each call's relevant variables and arguments, one call a line.
fn submit_to_mock(slurm_options: &[&str]) -> Vec<String> {
    let directory = TestDirectory::new();
    directory.write_file("a.mrc", create_small_map(0));
    directory
        .write_file("bin/sbatch", "#!/bin/sh\necho \"[$SLURM_MEM_PER_NODE|$SBATCH_GRES] $*\" >> calls\nwc -l < calls");
    fs::set_permissions(directory.get_path("bin/sbatch"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = directory.create_command(&["slurm"]);
    command.env("PATH", format!("{}:/usr/bin:/bin", directory.get_path("bin").display()));
    command.env("SLURM_MEM_PER_NODE", "4096").env("SBATCH_GRES", "gpu:1");
    run_and_assert_status(0, command.args(slurm_options).args(["run", "a.mrc"]));
    fs::read_to_string(directory.get_path("calls")).unwrap().lines().map(str::to_owned).collect()
}

#[test]
fn closing_job_requests_no_gpu_and_stale_memory_limit_is_not_exported() {
    let gpu_options = "--sbatch=-p gpu --gpus=1 -G 1 -G1 --gres gpu:1 --mem-per-gpu=8G -c 8";
    let calls = submit_to_mock(&[gpu_options]);
    assert!(calls[0].starts_with("[|gpu:1] ") && calls[0].contains("--gpus=1"), "{calls:?}");
    assert!(calls[1].starts_with("[|] ") && calls[1].contains(".log -p gpu -c 8 --dependency"), "{calls:?}");
    assert_contains(&submit_to_mock(&[gpu_options, "--close-sbatch=-p cpu"])[1], ".log -p cpu --dependency");
}

#[test]
fn shards_beyond_max_array_size_are_split_into_arrays() {
    let calls = submit_to_mock(&["--shards=2500", "--max-running=8"]);
    let expected_arrays = [
        ("--array=1-1000%8 --wrap", 0),
        ("--array=1-1000%8 --dependency=afterany:1 --wrap", 1000),
        ("--array=1-500%8 --dependency=afterany:1:2 --wrap", 2000),
    ];
    assert_eq!(calls.len(), 4);
    for (call, (options, offset)) in calls.iter().zip(expected_arrays) {
        assert_contains(call, options);
        assert_contains(call, &format!("--shard \"$((SLURM_ARRAY_TASK_ID + {offset}))/2500\""));
    }
    assert_contains(&calls[3], "--dependency=afterany:1:2:3 --wrap");
}

/// A private one-node cluster on unused loopback ports.
struct Cluster {
    directory: TestDirectory,
    daemons: Vec<Child>,
}

impl Cluster {
    fn start() -> Cluster {
        let mut cluster = Cluster { directory: TestDirectory::new(), daemons: Vec::new() };
        let root = cluster.directory.get_path("");
        let (root, user) = (root.display(), run_and_assert_status(0, Command::new("id").arg("-un")));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [control_port, node_port] = listeners.map(|listener| listener.local_addr().unwrap().port());
        let configuration = format!(
            "ClusterName=test\nSlurmctldHost=localhost(127.0.0.1)\nSlurmctldPort={control_port}\nSlurmdPort={node_port}\n\
             CommunicationParameters=NoCtldInAddrAny,NoInAddrAny\nAuthInfo=socket={root}munge.socket,cred_expire=5\n\
             SlurmUser={user}SlurmdUser={user}StateSaveLocation={root}state\nSlurmdSpoolDir={root}spool\n\
             SlurmctldPidFile={root}slurmctld.pid\nSlurmdPidFile={root}slurmd.pid\n\
             ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\nSelectType=select/cons_tres\n\
             SelectTypeParameters=CR_CPU\nSlurmdParameters=config_overrides\n\
             SchedulerParameters=batch_sched_delay=0,sched_interval=1\n\
             NodeName=localhost NodeAddr=127.0.0.1 CPUs=4\nPartitionName=all Nodes=localhost Default=YES\n"
        );
        cluster.directory.write_file("slurm.conf", configuration);
        cluster.directory.write_file("munge.key", [(); 64].map(|()| rand::random::<u8>()));
        let files = ["key-file=key", "socket=socket", "pid-file=pid", "seed-file=seed"];
        let files = files.map(|file| format!("--{}", file.replace('=', &format!("={root}munge."))));
        cluster.start_daemon("munged", &[&["-F", "-f"], &files.each_ref().map(String::as_str)[..]].concat());
        wait_until("munged", || cluster.directory.get_path("munge.socket").exists());
        cluster.start_daemon("slurmctld", &["-D"]);
        cluster.start_daemon("slurmd", &["-D", "-N", "localhost"]);
        wait_until("an idle node", || cluster.query_stdout("sinfo", &["-ho", "%T"]) == "idle");
        cluster
    }

    fn start_daemon(&mut self, name: &str, arguments: &[&str]) {
        let mut command = Command::new(format!("/usr/sbin/{name}"));
        self.configure_command(&mut command).args(arguments).stdout(Stdio::null()).stderr(Stdio::null());
        self.daemons.push(command.spawn().expect("slurmctld, slurmd, slurm-client and munge are installed"));
    }

    fn configure_command<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("SLURM_CONF", self.directory.get_path("slurm.conf"))
    }

    #[track_caller]
    fn run_command(&self, program: &str, arguments: &[&str]) {
        run_and_assert_status(0, self.configure_command(&mut Command::new(program)).args(arguments));
    }

    fn query_stdout(&self, program: &str, arguments: &[&str]) -> String {
        let output = self.configure_command(&mut Command::new(program)).args(arguments).output().unwrap();
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.query_stdout("scancel", &["--partition=all"]);
        for daemon in self.daemons.iter_mut().rev() {
            kill_process(Pid::from_child(daemon), Signal::TERM).ok();
            daemon.wait().ok();
        }
    }
}

#[test]
#[cfg_attr(not(oracles), ignore = "needs CRAI_ORACLES")]
fn array_with_killed_and_requeued_task_equals_uninterrupted_sweep() {
    let (cluster, emdb, directory) = (Cluster::start(), create_archive(24), TestDirectory::new());
    // One download of the second shard stalls, so that task is still running after it has committed its other entries.
    let shard: crai_batch::pipeline::Shard = "2/4".parse().unwrap();
    let stalled = (1..=24).find(|number| shard.contains_id(&format!("EMD-{number:04}"))).unwrap();
    emdb.server.inject_faults(&get_map_path(stalled), [Fault::Stall]);
    let mut submit =
        emdb.create_command(&directory, &["slurm", "--shards=4", "--sbatch=-c1", "sweep", "--stall-timeout=3600"]);
    let output = run_and_assert_status(0, cluster.configure_command(&mut submit).args(SINGLE_DETECTION_ARGS));
    let task = format!("{}_2", output.split_whitespace().nth(3).unwrap());
    wait_until("all entries but one", || directory.count_stored_entries() == 23);
    let others_ended = || cluster.query_stdout("squeue", &["-ho", "%i", "--name=crai-batch"]) == task;
    wait_until("the other tasks' end", others_ended);
    emdb.take_downloads();

    // The closing job is held, because a killed task satisfies its dependency until the task is requeued.
    let closing = cluster.query_stdout("squeue", &["-ho", "%i", "--name=crai-batch-close"]);
    cluster.run_command("scontrol", &["hold", &closing]);
    cluster.run_command("scancel", &["--batch", "--signal=KILL", &task]);
    wait_until("the task's termination", || cluster.query_stdout("squeue", &["-h", "--name=crai-batch"]).is_empty());
    cluster.run_command("scontrol", &["requeue", &task]);
    cluster.run_command("scontrol", &["release", &closing]);
    wait_until("an empty queue", || cluster.query_stdout("squeue", &["-h"]).is_empty());

    assert_eq!(emdb.take_downloads(), [stalled], "the requeued task screens only the remaining entry");
    let read_log = |name: String| fs::read_to_string(directory.get_path(&format!("results/slurm/{name}.log"))).unwrap();
    assert_eq!(read_log(task).matches("EMDB lists 24 entries").count(), 2);
    assert_contains(&read_log(format!("{closing}_close")), "holds 24 entries: 24 ok");
    assert_equals_uninterrupted_sweep(&emdb, &directory);
}
