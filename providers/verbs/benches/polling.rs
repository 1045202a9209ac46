//! A ping-pong of 8 bytes that polls and never sleeps, as perftest's does. `benches/verbs` runs it.
//!
//! `polling INTERFACE ROUNDS` echoes. `polling INTERFACE ROUNDS PEER` prints the mean and the median
//! of one-way latency, in microseconds.

use std::{
    env,
    time::{Duration, Instant},
};

use dapl_evd::{
    Adapter, Buffers, Disconnect, Error, Evd, Event, Flags, Outcome, Post, Progress, Result,
};
use dapl_verbs::Verbs;

const PORT: u64 = 18515;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(120));

fn next_message(evd: &Evd) -> Result<Buffers> {
    loop {
        match evd.dequeue()? {
            Some(Event::Completion(done)) => match done.outcome() {
                Outcome::Received(message) => return Ok(message),
                _ => return Err(Error::Closed),
            },
            Some(Event::Connection(change)) if change.is_final() => return Err(Error::Closed),
            _ => {}
        }
    }
}

fn main() -> Result<()> {
    let args: Vec<_> = env::args().skip(1).collect();
    let (Some(interface), Some(Ok(rounds))) = (args.first(), args.get(1).map(|it| it.parse()))
    else {
        println!("skipped: run benches/verbs, which has a device");
        return Ok(());
    };
    let adapter = Adapter::builder(Verbs::open(interface)?).progress(Progress::Manual).open()?;
    let (evd, pool) = (Evd::new(16), adapter.pool(3, 8)?);
    let (endpoint, message) = (adapter.endpoint(&evd).build()?, pool.copy_of(&[0; 8])?.freeze());
    (0..2).try_for_each(|_| Ok::<_, Error>(endpoint.recv(pool.get()?)?))?;
    let send = || endpoint.post(Post::send(message.clone()).flags(Flags::SUPPRESS));

    if let Some(peer) = args.get(2) {
        endpoint.connect(peer.parse()?, PORT, &[])?;
        evd.wait(PATIENCE)?;
        let mut times: Vec<f64> = Vec::with_capacity(rounds);
        let mut before = Instant::now();
        for _ in 0..rounds {
            send()?;
            endpoint.recv(next_message(&evd)?)?;
            let now = Instant::now();
            times.push((now - before).as_secs_f64() * 1e6 / 2.0);
            before = now;
        }
        // perftest leaves out its two slowest too.
        times.sort_by(f64::total_cmp);
        times.truncate(rounds.saturating_sub(2).max(1));
        println!("{} {}", times.iter().sum::<f64>() / times.len() as f64, times[times.len() / 2]);
    } else {
        let _listener = adapter.listen(PORT, &evd)?;
        let Event::Incoming(request) = evd.wait(PATIENCE)? else { return Err(Error::Closed) };
        request.accept(&endpoint, &[])?;
        for _ in 0..rounds {
            let received = next_message(&evd)?;
            send()?;
            endpoint.recv(received)?;
        }
    }
    endpoint.disconnect(Disconnect::Graceful);
    while !matches!(evd.wait(PATIENCE)?, Event::Connection(change) if change.is_final()) {}
    Ok(())
}
