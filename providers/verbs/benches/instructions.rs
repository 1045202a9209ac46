//! Posts and completes one message at a time, in functions that callgrind can count.
//! `benches/verbs` runs it, on the interface named by `$VERBS_INTERFACE`.

use std::{env, thread, time::Duration};

use dapl_evd::{Adapter, Buffer, Endpoint, Error, Evd, Event, Progress, Result, Status};
use dapl_verbs::Verbs;

const ROUNDS: usize = 500;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(120));

#[inline(never)]
fn counted_receive(endpoint: &Endpoint, buffer: Buffer) -> Result<()> {
    Ok(endpoint.recv(buffer)?)
}

#[inline(never)]
fn counted_send(endpoint: &Endpoint, buffer: Buffer) -> Result<()> {
    Ok(endpoint.send(buffer)?)
}

#[inline(never)]
fn counted_completions(evd: &Evd, events: &mut Vec<Event>) -> Result<usize> {
    evd.dequeue_batch(events, 2)
}

fn main() -> Result<()> {
    let Ok(interface) = env::var("VERBS_INTERFACE") else {
        println!("skipped: run benches/verbs, which has a device");
        return Ok(());
    };
    let adapter = Adapter::builder(Verbs::open(&interface)?).progress(Progress::Manual).open()?;
    let (evd, pool) = (Evd::new(16), adapter.pool(2, 8)?);
    let listener = adapter.listen(0, &evd)?;
    let endpoint = || adapter.endpoint(&evd).connect_timeout(Duration::MAX).build();
    let (client, server) = (endpoint()?, endpoint()?);
    client.connect(adapter.info().address, listener.qualifier(), &[])?;
    let Event::Incoming(request) = evd.wait(PATIENCE)? else { return Err(Error::Closed) };
    request.accept(&server, &[])?;
    for _ in [&client, &server] {
        assert!(matches!(evd.wait(PATIENCE)?, Event::Connection(it) if !it.is_final()));
    }

    let mut events = Vec::with_capacity(2);
    for _ in 0..ROUNDS {
        counted_receive(&server, pool.get()?)?;
        counted_send(&client, pool.copy_of(&[0; 8])?)?;
        // Polls that find nothing are waiting, not cost. Any that remain only raise the count.
        while events.len() < 2 {
            thread::sleep(Duration::from_millis(20));
            counted_completions(&evd, &mut events)?;
        }
        let succeeded = |it| matches!(it, Event::Completion(it) if it.status() == Status::Success);
        assert!(events.drain(..).all(succeeded));
    }
    println!("{ROUNDS}");
    Ok(())
}
