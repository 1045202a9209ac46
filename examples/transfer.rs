//! Many RDMA writes in flight from slices of one large mapping, with no copy and no `unsafe`.
//!
//! ```text
//! cargo run --release --example transfer -- [ADAPTER] [MEBIBYTES]
//! ```
//!
//! The target exposes its memory and names it in its accept. It gets no event while the writes
//! land. A message behind the last write tells it that they all have.

#![forbid(unsafe_code)]

use std::{
    env,
    error::Error,
    thread,
    time::{Duration, Instant},
};

use dapl::{Access, Adapter, Buffers, Change, Evd, Event, Frozen, Post, RemoteRegion, Status};
use memmap2::MmapMut;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const SLICE: usize = 1 << 20;
const IN_FLIGHT: usize = 32;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

fn main() -> Result<()> {
    let adapter = dapl::open(env::args().nth(1).as_deref().unwrap_or("tcp:127.0.0.1"))?;
    let mebibytes: u16 = env::args().nth(2).map_or(Ok(256), |text| text.trim().parse())?;
    let size = usize::from(mebibytes) << 20;

    let mut mapping = MmapMut::map_anon(size)?;
    for (word, index) in mapping.as_chunks_mut().0.iter_mut().zip(0_u64..) {
        *word = index.to_le_bytes();
    }
    // The registration owns the mapping now, and frees it with the last slice.
    let source = adapter.zone().register_read_only(mapping.make_read_only()?)?;

    let evd = Evd::new(4);
    let listener = adapter.listen(0, &evd)?;
    let (time, copy) = thread::scope(|scope| {
        let target = scope.spawn(|| be_written(&adapter, &evd, size));
        let time = write(&adapter, listener.qualifier(), &source);
        (time, target.join().expect("the target does not panic"))
    });
    let seconds = time?.as_secs_f64();
    if copy?[..] != source[..] {
        return Err("the copy differs".into());
    }
    println!("{mebibytes} MiB arrived intact, at {:.0} MiB/s", f64::from(mebibytes) / seconds);
    Ok(())
}

fn write(adapter: &Adapter, port: u64, source: &Frozen) -> Result<Duration> {
    let evd = Evd::new(IN_FLIGHT);
    let endpoint = adapter.endpoint(&evd).request_depth(IN_FLIGHT).build()?;
    endpoint.connect(adapter.info().address, port, &[])?;
    let target = match evd.wait(None)? {
        Event::Connection(change) if change.is_final() => return Err(change.to_string().into()),
        Event::Connection(change) => RemoteRegion::from_bytes(change.private_data())?,
        other => return Err(format!("unexpected {other:?}").into()),
    };

    let start = Instant::now();
    let writes = (0..source.len()).step_by(SLICE).map(|at| -> dapl::Result<Post> {
        Ok(Post::write(source.slice(at..at + SLICE)?, target.slice(at as u64..)?))
    });
    for (posted, post) in writes.chain([Ok(Post::send(Buffers::new()))]).enumerate() {
        // A post holds its slot until its completion is taken.
        if posted >= IN_FLIGHT {
            await_success(&evd)?;
        }
        endpoint.post(post?)?;
    }
    // The target hangs up when it has everything.
    loop {
        match evd.wait(PATIENCE)? {
            Event::Connection(end) if end.change() == Change::Disconnected => break,
            Event::Connection(end) => return Err(end.to_string().into()),
            _ => {}
        }
    }
    Ok(start.elapsed())
}

fn be_written(adapter: &Adapter, evd: &Evd, size: usize) -> Result<MmapMut> {
    // While a peer can write it, the memory cannot be borrowed.
    let exposed = adapter.zone().expose(MmapMut::map_anon(size)?, Access::REMOTE_WRITE)?;
    let Event::Incoming(incoming) = evd.wait(PATIENCE)? else { return Err("no caller".into()) };
    let endpoint = adapter.new_lane()?.endpoint(evd).build()?;
    endpoint.recv(Buffers::new())?;
    incoming.accept(&endpoint, &exposed.remote().to_bytes())?;
    await_success(evd)?;
    Ok(exposed.revoke())
}

fn await_success(evd: &Evd) -> Result<()> {
    loop {
        match evd.wait(None)? {
            Event::Completion(done) if done.status() == Status::Success => return Ok(()),
            Event::Connection(end) if end.is_final() => return Err(end.to_string().into()),
            _ => {}
        }
    }
}
