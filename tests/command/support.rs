//! Starting the command, and reading what it prints.

use std::{
    fs,
    io::{self, BufRead, BufReader},
    process::{Child, ChildStdout, Command, Output, Stdio},
};

use rustix::process::Pid;
use serde_json::Value;

use crate::wait::eventually;

pub(crate) const ADAPTERS: [&str; 3] = ["tcp:127.0.0.1", "shm", "sim"];

/// The command, with arguments that are separated by spaces.
pub(crate) fn dapl(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dapl"));
    command.env_remove("RUST_LOG").args(args.split(' ').filter(|arg| !arg.is_empty()));
    command
}

/// What a run that succeeds prints. Its standard error must stay empty.
#[track_caller]
pub(crate) fn text(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(status.success() && stderr.is_empty(), "{command:?}: {status}: {stderr}");
    String::from_utf8(stdout).unwrap()
}

/// The one JSON value that a run prints.
#[track_caller]
pub(crate) fn json(args: &str) -> Value {
    serde_json::from_str(&text(dapl(args).arg("--json"))).unwrap()
}

/// Asserts that a run exits with `code`, and with one line that names `cause`.
#[track_caller]
pub(crate) fn assert_fails(args: &str, code: i32, cause: &str) {
    let Output { status, stderr, .. } = dapl(args).output().unwrap();
    let said = String::from_utf8(stderr).unwrap();
    assert_eq!(status.code(), Some(code), "{args}: {said}");
    let line = said.strip_prefix("dapl: ").and_then(|line| line.strip_suffix('\n'));
    assert!(line.is_some_and(|line| !line.contains(char::is_control)), "{args}: {said:?}");
    assert!(said.contains(cause), "{args}: {said}");
}

/// A command in the background, which is killed when the test ends.
pub(crate) struct Running {
    process: Child,
    lines: io::Lines<BufReader<ChildStdout>>,
}

impl Running {
    pub(crate) fn start(args: &str) -> Self {
        let mut process = dapl(args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(process.stdout.take().unwrap()).lines(), process }
    }

    /// A listener on a free port, and that port.
    pub(crate) fn listen(args: &str) -> (Self, u64) {
        let mut listener = Self::start(&format!("{args} --json --listen 0"));
        let port = listener.json()["port"].as_u64().unwrap();
        (listener, port)
    }

    pub(crate) fn line(&mut self) -> String {
        let line = self.lines.next();
        line.unwrap_or_else(|| panic!("it ended: {:?}", self.finish())).unwrap()
    }

    pub(crate) fn json(&mut self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    /// The processes that it has started.
    pub(crate) fn children(&self) -> Vec<Pid> {
        let names = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name());
        let all = names.filter_map(|name| Pid::from_raw(name.to_str()?.parse().ok()?));
        all.filter(|&pid| state_and_parent(pid).is_some_and(|it| it.1 == self.pid())).collect()
    }

    /// Waits for it to end, and returns its exit code and its standard error.
    pub(crate) fn finish(&mut self) -> (Option<i32>, String) {
        // It could not end while its standard output is full.
        while self.lines.next().is_some() {}
        let said = io::read_to_string(self.process.stderr.take().unwrap()).unwrap();
        (self.process.wait().unwrap().code(), said)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn state_and_parent(pid: Pid) -> Option<(char, Pid)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.parse().ok()?, Pid::from_raw(fields.next()?.parse().ok()?)?))
}

/// Waits for a process that is not this one's child to die.
#[track_caller]
pub(crate) fn assert_dies(pid: Pid) {
    eventually(|| state_and_parent(pid).is_none_or(|(state, _)| state == 'Z'));
}
