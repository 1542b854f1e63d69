//! Runs tests and their jobs as an ordinary user when root has started them under `tests/as-user`.
//!
//! The test process keeps root only as its saved uid, which `exec` discards. So each child is
//! unprivileged, unless the test asks for root in order to set something up.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::LazyLock;

use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

pub struct TestUser {
    pub name: String,
    pub home: String,
    uid: Uid,
    gid: Gid,
}

/// `None` if the tests run as the user who started them. The first access switches the process.
pub static TEST_USER: LazyLock<Option<TestUser>> = LazyLock::new(|| {
    let name = std::env::var("STANCHION_TEST_USER").ok().filter(|_| geteuid().is_root())?;
    let entry = Command::new("getent").args(["passwd", &name]).output().unwrap().stdout;
    let entry = String::from_utf8(entry).unwrap();
    let [_, _, uid, gid, _, home, _] = entry.split(':').collect::<Vec<_>>()[..] else {
        panic!("STANCHION_TEST_USER is {name:?}, which is not an account");
    };
    let (uid, gid) = (uid.parse().unwrap(), gid.parse().unwrap());
    // SAFETY: the group list is empty. The C library applies each call to all threads.
    #[allow(unsafe_code)]
    unsafe {
        assert_eq!(libc::setgroups(0, std::ptr::null()), 0);
        assert_eq!(libc::setresgid(gid, gid, 0), 0);
        assert_eq!(libc::setresuid(uid, uid, 0), 0);
    }
    Some(TestUser { name, home: home.into(), uid: Uid::from_raw(uid), gid: Gid::from_raw(gid) })
});

fn set_thread_ids(uid: Uid, gid: Gid) -> std::io::Result<()> {
    set_thread_res_gid(gid, gid, Gid::ROOT)?;
    Ok(set_thread_res_uid(uid, uid, Uid::ROOT)?)
}

/// Runs `action` as the user who started the tests. Other threads stay unprivileged.
pub fn run_privileged<T: Send>(action: impl FnOnce() -> T + Send) -> T {
    if TEST_USER.is_none() {
        return action();
    }
    let privileged_action = || {
        set_thread_ids(Uid::ROOT, Gid::ROOT).unwrap();
        action()
    };
    std::thread::scope(|scope| scope.spawn(privileged_action).join().unwrap())
}

/// Makes `command` start as the user who started the tests.
#[allow(unsafe_code)]
pub fn make_privileged(command: &mut Command) -> &mut Command {
    if TEST_USER.is_some() {
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(|| set_thread_ids(Uid::ROOT, Gid::ROOT)) };
    }
    command
}

/// Returns the prefix with which a privileged script runs a command as the user of the jobs.
pub fn format_unprivileged_prefix() -> String {
    LazyLock::force(&TEST_USER);
    format!("setpriv --reuid {} --regid {} --clear-groups", geteuid().as_raw(), getegid().as_raw())
}

/// Returns the name of the user of the jobs.
pub fn get_user_name() -> String {
    LazyLock::force(&TEST_USER);
    let name = Command::new("id").arg("-un").output().unwrap().stdout;
    String::from_utf8(name).unwrap().trim_end().into()
}
