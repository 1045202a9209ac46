//! Copies a file of any size between two processes, through a few registered buffers.
//!
//! ```text
//! cargo run --release --example copy -- SRC DEST [ADAPTER]
//! ```
//!
//! The reader starts this program again as the writer, with DEST as its standard output. It sends
//! the file in chunks, then an empty message. The writer answers each with a *credit* once the
//! chunk is written and its buffer is posted again, so every message finds a receive.

use std::{
    env,
    error::Error,
    fs::File,
    hash::{BuildHasher, RandomState},
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::Path,
    process::{Command, ExitCode},
    thread,
};

use dapl::{Adapter, Buffers, Endpoint, Evd, Event, Flags, Outcome, Post};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CHUNK: usize = 256 << 10;
const WINDOW: usize = 16;
/// Holds "PORT PASSWORD ADAPTER" in the writer's environment.
const INVITATION: &str = "DAPL_COPY_INVITATION";

fn main() -> ExitCode {
    let args = Vec::from_iter(env::args_os().skip(1));
    let result = match (env::var(INVITATION), &args[..]) {
        (Ok(invitation), []) => write(&invitation),
        (_, [from, to]) => copy(from.as_ref(), to.as_ref(), "tcp:127.0.0.1"),
        (_, [from, to, adapter]) => copy(from.as_ref(), to.as_ref(), &adapter.to_string_lossy()),
        _ => Err("usage: copy SRC DEST [ADAPTER]".into()),
    };
    result.inspect_err(|error| eprintln!("copy: {error}")).map_or(ExitCode::FAILURE, |()| 0.into())
}

fn copy(from: &Path, to: &Path, adapter_name: &str) -> Result<()> {
    let adapter = dapl::open(adapter_name)?;
    let (source, destination) = open_both(from, to)?;
    let evd = Evd::new(2 * WINDOW);
    let listener = adapter.listen(0, &evd)?;
    // Anybody on this host can reach the listener, and only the writer is to get the file.
    let password = format!("{:016x}", RandomState::new().hash_one(()));
    let mut writer = Command::new(env::current_exe()?)
        .env(INVITATION, format!("{} {password} {adapter_name}", listener.qualifier()))
        .stdout(destination)
        .spawn()?;
    let (sent, status) = thread::scope(|scope| {
        // A software event ends the wait for a writer that will never call.
        let watcher = scope.spawn(|| writer.wait().inspect(|_| _ = evd.post(0)));
        let admitted = admit(&adapter, &evd, &password);
        let sent = admitted.and_then(|peer| send(source, &adapter, &evd, &peer));
        // The writer stops when its connection ends, however that comes about.
        adapter.close();
        (sent, watcher.join().expect("the watcher does not panic"))
    });
    let (bytes, status) = (sent?, status?);
    if !status.success() {
        return Err(format!("the writer failed: {status}").into());
    }
    eprintln!("copied {bytes} bytes");
    Ok(())
}

/// Leaves the destination's bytes alone, since it may be the source under another name.
fn open_both(from: &Path, to: &Path) -> Result<(File, File)> {
    let source = File::open(from).map_err(|error| format!("cannot read {from:?}: {error}"))?;
    let about = source.metadata()?;
    if about.is_dir() {
        return Err(format!("{from:?} is a directory").into());
    }
    let mut options = File::options();
    let opened = options.write(true).create(true).mode(about.mode() & 0o777).open(to);
    let destination = opened.map_err(|error| format!("cannot write {to:?}: {error}"))?;
    let other = destination.metadata()?;
    if (about.dev(), about.ino()) == (other.dev(), other.ino()) {
        return Err(format!("{from:?} and {to:?} are the same file").into());
    }
    Ok((source, destination))
}

fn admit(adapter: &Adapter, evd: &Evd, password: &str) -> Result<Endpoint> {
    loop {
        match evd.wait(None)? {
            // Some adapters pad private data. Dropping any other request rejects it.
            Event::Incoming(call) if call.private_data().starts_with(password.as_bytes()) => {
                let writer = adapter.endpoint(evd).build()?;
                call.accept(&writer, &[])?;
                return Ok(writer);
            }
            Event::Software(_) => return Err("the writer ended without connecting".into()),
            _ => {}
        }
    }
}

/// Returns how many bytes the writer has confirmed.
fn send(mut source: File, adapter: &Adapter, evd: &Evd, writer: &Endpoint) -> Result<usize> {
    let pool = adapter.pool(WINDOW, CHUNK)?;
    let (mut total, mut unconfirmed, mut at_end) = (0, 0, false);
    while !at_end || unconfirmed > 0 {
        if at_end || unconfirmed == WINDOW {
            next_message(evd)?;
            unconfirmed -= 1;
            continue;
        }
        let mut chunk = pool.get_wait(None)?;
        chunk.set_len(CHUNK)?;
        let len = source.read(&mut chunk).map_err(|error| format!("cannot read: {error}"))?;
        chunk.set_len(len)?;
        writer.recv(Buffers::new())?;
        // With no completion to carry it, the buffer returns to the pool by itself.
        writer.post(Post::send(chunk).flags(Flags::SUPPRESS))?;
        (total, unconfirmed, at_end) = (total + len, unconfirmed + 1, len == 0);
    }
    Ok(total)
}

/// The writer's process.
fn write(invitation: &str) -> Result<()> {
    let [port, password, adapter] = Vec::from_iter(invitation.splitn(3, ' '))[..] else {
        return Err("the invitation is malformed".into());
    };
    let (adapter, evd) = (dapl::open(adapter)?, Evd::new(2 * WINDOW));
    let (reader, pool) = (adapter.endpoint(&evd).build()?, adapter.pool(WINDOW, CHUNK)?);
    for _ in 0..WINDOW {
        reader.recv(pool.get()?)?;
    }
    reader.connect(adapter.info().address, port.parse()?, password.as_bytes())?;

    let mut destination = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut chunk = next_message(&evd)?;
    // Only now is there something to replace the old bytes with.
    if destination.metadata()?.is_file() {
        destination.set_len(0)?;
    }
    while !chunk.is_empty() {
        let written = chunk.iter().try_for_each(|bytes| destination.write_all(bytes));
        written.map_err(|error| format!("cannot write: {error}"))?;
        reader.recv(chunk)?;
        reader.send(Buffers::new())?;
        chunk = next_message(&evd)?;
    }
    // The reader hangs up when it has this last credit.
    reader.send(Buffers::new())?;
    while !matches!(evd.wait(None)?, Event::Connection(_)) {}
    Ok(())
}

fn next_message(evd: &Evd) -> Result<Buffers> {
    loop {
        match evd.wait(None)? {
            Event::Completion(done) => {
                if let Outcome::Received(message) = done.outcome() {
                    return Ok(message);
                }
            }
            Event::Connection(change) if change.is_final() => {
                return Err(format!("the connection ended early: {change}").into());
            }
            _ => {}
        }
    }
}
