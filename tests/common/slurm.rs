//! A real Slurm on the rig: munged and slurmctld on h1, and a slurmd on each of h1 to h4.

use std::fs;
use std::ops::Deref;

use super::rig::Rig;
use super::{Job, until};

pub struct Slurm(Rig);

impl Deref for Slurm {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.0
    }
}

impl Slurm {
    pub fn new() -> Self {
        let slurm = Self(Rig::new(4));
        let dir = slurm.path("slurm");
        fs::create_dir_all(dir.join("spool")).unwrap();
        let dir = dir.display();
        let settings = format!(
            "ClusterName=test
            SlurmctldHost=h1
            SlurmUser=root
            AuthInfo=socket={dir}/munge.sock
            StateSaveLocation={dir}/state
            SlurmdSpoolDir={dir}/spool/%n
            SlurmctldPidFile={dir}/controller.pid
            SlurmctldLogFile={dir}/controller.log
            SlurmdPidFile={dir}/%n.pid
            SlurmdLogFile={dir}/%n.log
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MailProg=/bin/true
            MessageTimeout=4
            SchedulerParameters=batch_sched_delay=0
            NodeName=h[1-4] CPUs=1
            PartitionName=all Nodes=ALL Default=YES State=UP\n"
        );
        slurm.write("slurm/slurm.conf", settings);
        slurm.write("slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n");
        slurm.administer(&format!(
            "cd {dir}; (umask 077; head -c 128 /dev/urandom >munge.key)
            munged --force --key-file={dir}/munge.key --socket={dir}/munge.sock \
                --pid-file={dir}/munge.pid --seed-file={dir}/munge.seed --log-file={dir}/munge.log
            slurmctld -c"
        ));
        for host in ["h1", "h2", "h3", "h4"] {
            slurm.shell(host, &format!("SLURM_CONF={dir}/slurm.conf slurmd -N {host}"));
        }
        let is_ready = || (slurm.ask("sinfo -h -o '%D %t'") == "4 idle\n").then_some(());
        until(|| format!("Slurm: {}", slurm.read("slurm/controller.log")), is_ready);
        slurm
    }

    /// Runs a script as the test's user on h1, where Slurm's commands find this cluster.
    #[track_caller]
    pub fn ask(&self, script: &str) -> String {
        let mut command = self.command_on("h1", "sh");
        command.args(["-ec", script]).env("SLURM_CONF", self.path("slurm/slurm.conf"));
        self.spawn(&mut command).wait().expect(0).stdout
    }

    /// The same as root.
    #[track_caller]
    pub fn administer(&self, script: &str) -> String {
        let settings = self.path("slurm/slurm.conf");
        self.shell("h1", &format!("export SLURM_CONF={}\n{script}", settings.display()))
    }

    /// Submits a batch script for all four nodes, and follows its output and its status. Unlike
    /// `sbatch --wait`, this does not wait for Slurm to give a dead node up.
    pub fn submit(&self, directives: &str, script: &str) -> Job<'_> {
        self.write(
            "job.sh",
            format!("#!/bin/bash\n{directives}\n({script}) >stdout 2>stderr\necho $? >status\n"),
        );
        let follow = "mkfifo stdout stderr status; sbatch --quiet --nodes 4 job.sh || exit
            cat stdout & cat stderr >&2; wait; exit $(cat status)";
        let mut command = self.command_on("h1", "sh");
        self.spawn(command.args(["-c", follow]).env("SLURM_CONF", self.path("slurm/slurm.conf")))
    }
}
