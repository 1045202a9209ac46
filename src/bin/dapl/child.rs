//! Other processes of this command, which never outlive it.

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    process::{self, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Pid, Signal, set_parent_process_death_signal};
use serde_json::Value;

/// This command, run again with `--attached --json`. Dropping it kills the process.
pub(crate) struct Child {
    process: process::Child,
    lines: BufReader<ChildStdout>,
}

/// Has the kernel kill this process, even a stopped one, when the thread that started it ends.
///
/// The parent may have ended already. So a child prints its first line after this call, which then
/// fails on the closed pipe.
pub(crate) fn attach() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL)).context("cannot attach to the parent")
}

impl Child {
    /// Starts `dapl ARGS`, and returns it with the port in its first line. Call it on the main
    /// thread.
    pub(crate) fn listener(args: &[&str]) -> Result<(Self, u64)> {
        let mut process = Command::new(env::current_exe().context("cannot find this program")?)
            .args(args)
            .args(["--attached", "--json"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot start a peer process")?;
        let lines = BufReader::new(process.stdout.take().expect("it was piped"));
        let mut child = Self { process, lines };
        let port = child.read()?["port"].as_u64().context("the peer process named no port")?;
        Ok((child, port))
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    /// Sends it a line. If it has ended, the next [`read`](Self::read) says why.
    pub(crate) fn tell(&mut self, line: &Value) {
        if let Some(stdin) = &mut self.process.stdin {
            let _ = stdin.write_all(format!("{line}\n").as_bytes());
        }
    }

    /// Its next line.
    pub(crate) fn read(&mut self) -> Result<Value> {
        let mut line = String::new();
        if self.lines.read_line(&mut line).context("cannot hear the peer process")? == 0 {
            self.finish()?;
            bail!("the peer process ended early");
        }
        serde_json::from_str(&line).context("the peer process printed something else than JSON")
    }

    /// Waits for it to end by itself, and fails if it did.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let words = self.last_words();
        let status = self.process.wait().context("cannot wait for the peer process")?;
        if !status.success() {
            bail!("the peer process failed: {}", words.unwrap_or_else(|| status.to_string()));
        }
        Ok(())
    }

    /// Kills it, and adds whatever it complained of to `error`, of which that may be the cause.
    pub(crate) fn blame(mut self, error: anyhow::Error) -> anyhow::Error {
        let _ = self.process.kill();
        match self.last_words() {
            Some(words) => anyhow!("{error:#}; the peer process said: {words}"),
            None => error,
        }
    }

    fn last_words(&mut self) -> Option<String> {
        let words = io::read_to_string(self.process.stderr.take()?).ok()?;
        let words = words.trim().trim_start_matches("dapl: ");
        (!words.is_empty()).then(|| words.into())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
