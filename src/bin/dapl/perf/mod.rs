//! `dapl perf`.

mod latency;
mod pace;
mod plan;
mod stream;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use dapl::{Adapter, Buffers, Evd, Event, Flags, Frozen, Lane, Post};
use serde_json::{Value, json};

use self::{
    pace::Length,
    plan::{Plan, Test},
    stream::{TALLIES_IN_FLIGHT, TALLY_SIZE},
};
use crate::{
    args::{self, Target},
    link::{HungUp, Link},
    meeting::{Meeting, Server, Service},
    output::Output,
    pattern,
};

const EXAMPLES: &str = "\
Examples:
  dapl perf latency --cpus 0,1
  dapl perf rate --adapter shm --batch 1
  dapl perf bandwidth --size 64K --json | jq .value
  dapl perf --listen --adapter tcp:192.0.2.1      on one host, and on another:
  dapl perf latency 192.0.2.1";

/// The warm-up is this fraction of the measured phase.
const WARM_UP_PARTS: u32 = 10;
const SEED: u64 = 0;
/// A default batch has at most this many messages and bytes.
const BATCH: (usize, usize) = (64, 64 << 10);

/// Measure latency, message rate or bandwidth
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// What to measure. A listener serves all three, as each client asks
    #[arg(required_unless_present = "listen", ignore_case = true)]
    test: Option<Test>,
    #[command(flatten)]
    meeting: Meeting,
    /// Bytes in a message, such as 8, 64K or 1MiB [default: 8, or 1MiB for bandwidth]
    #[arg(short, long, value_parser = args::size)]
    size: Option<usize>,
    /// How long to measure, after a warm-up of a tenth of that
    #[arg(short = 't', long, default_value = "1", value_parser = args::time)]
    seconds: Duration,
    /// Measure this many messages or round trips, instead of for a time
    #[arg(short = 'n', long, value_parser = args::count, conflicts_with = "seconds")]
    count: Option<u64>,
    /// Sends in one post, for rate and bandwidth [default: 64, or as many as make 64K]
    #[arg(short, long, value_name = "N", value_parser = args::count)]
    batch: Option<u64>,
    /// Messages in flight, for rate and bandwidth [default: 1024, or as many as make 8M]
    #[arg(short, long, value_name = "N", value_parser = args::count)]
    window: Option<u64>,
    /// Buffers that the receiver posts [default: the window; from 256K, one if the adapter allows]
    #[arg(long, value_name = "N", value_parser = args::count)]
    buffers: Option<u64>,
    /// For latency: both sides poll and never sleep, as perftest's programs do
    #[arg(long)]
    poll: bool,
}

struct Measured {
    /// Messages, or round trips.
    count: u64,
    elapsed: Duration,
    percentiles: Vec<(&'static str, f64)>,
}

pub(crate) fn run(args: &Args, out: Output) -> Result<()> {
    let service = Service { name: "perf", serve };
    args.meeting.run(&service, out, |adapter, target| measure(args, adapter, target, out))
}

fn measure(args: &Args, adapter: &Adapter, target: Target, out: Output) -> Result<()> {
    let test = args.test.context("name a test: latency, rate or bandwidth")?;
    let [batch, window, buffers] = [args.batch, args.window, args.buffers]
        .map(|number| number.map(|number| usize::try_from(number).unwrap_or(usize::MAX)));
    ensure!(
        test != Test::Latency || batch.or(window).or(buffers).is_none(),
        "--batch, --window and --buffers are for rate and bandwidth: latency sends one at a time"
    );
    ensure!(!args.seconds.is_zero(), "--seconds must be above zero");
    ensure!(test == Test::Latency || !args.poll, "--poll is for latency");
    let plan =
        Plan { polls: args.poll, ..Plan::new(test, args.size, window, buffers, adapter.info())? };
    let largest = stream::largest_batch(&plan);
    let batch = batch.unwrap_or((BATCH.1 / plan.size.max(1)).clamp(1, BATCH.0).min(largest));
    ensure!(batch <= largest, "--batch {batch} is more than half of --window {}", plan.window);
    let length = args.count.map_or(Length::Time(args.seconds), Length::Count);

    let answers = match test {
        Test::Latency => (plan.buffers, plan.size),
        Test::Rate | Test::Bandwidth => (TALLIES_IN_FLIGHT, TALLY_SIZE),
    };
    let link = prepare(adapter, adapter.lane(), plan.window, answers, plan.polls)?;
    let message = source(adapter, plan.size)?;
    let mark = source(adapter, usize::from(plan.size == 0))?;
    link.connect(target, &plan.encode())?;
    let measured = match test {
        Test::Latency => latency::measure(&link, &message, length),
        _ => stream::measure(&link, &plan, [&message, &mark], batch, length),
    }?;
    link.close()?;
    report(&adapter.info().name, &plan, batch, &measured, out)
}

/// Serves one client at a time, so that none disturbs another's figures. The rest wait in the
/// listener's backlog.
fn serve(server: &Server) -> Result<()> {
    loop {
        let Event::Incoming(incoming) = server.evd.wait(None)? else { continue };
        let (client, adapter) = (incoming.peer().0, &server.adapter);
        let prepared = Plan::decode(incoming.private_data(), adapter.info()).and_then(|plan| {
            let receives = (plan.buffers, plan.size);
            Ok((plan, prepare(adapter, &server.lane, TALLIES_IN_FLIGHT, receives, plan.polls)?))
        });
        match prepared {
            Err(why) => server.reject(incoming, &why),
            Ok((plan, link)) => {
                let accepted = incoming.accept(&link.endpoint, &[]).map_err(dapl::Error::from);
                let served =
                    accepted.map_err(Into::into).and_then(|()| follow(adapter, &link, &plan));
                if !server.conclude(client, served)? {
                    return Ok(());
                }
            }
        }
    }
}

/// Plays the server's part until the client disconnects, and returns how many messages it sent.
fn follow(adapter: &Adapter, link: &Link, plan: &Plan) -> Result<u64> {
    let mut served = 0;
    let Err(end) = match plan.test {
        Test::Latency => latency::answer(link, &source(adapter, plan.size)?, &mut served),
        _ => {
            stream::receive(link, plan, &adapter.pool(TALLIES_IN_FLIGHT, TALLY_SIZE)?, &mut served)
        }
    };
    if end.is::<HungUp>() { Ok(served) } else { Err(end) }
}

/// An endpoint with room for `window` sends, and `count` receives of `size` bytes posted.
fn prepare(
    adapter: &Adapter,
    lane: &Lane,
    window: usize,
    (count, size): (usize, usize),
    polls: bool,
) -> Result<Link> {
    let evd = Evd::new(count + 2);
    let requests = window.max(TALLIES_IN_FLIGHT).min(adapter.info().limits.queue_depth);
    let endpoint = lane.endpoint(&evd).request_depth(requests).receive_depth(count).build()?;
    let pool = adapter.pool(count, size.max(1))?;
    for _ in 0..count {
        endpoint.recv(pool.get()?)?;
    }
    Ok(Link { endpoint, evd, polls })
}

/// The bytes that every send of a test shares.
fn source(adapter: &Adapter, size: usize) -> Result<Frozen> {
    Ok(pattern::message(&adapter.pool(1, size.max(1))?, size, SEED)?.freeze())
}

fn check(arrived: &Buffers) -> Result<()> {
    let intact = arrived.as_slice().is_some_and(|bytes| pattern::matches(bytes, SEED));
    ensure!(intact, "a message arrived with the wrong bytes");
    Ok(())
}

/// A send whose success gives no event.
#[inline]
fn quiet_send(message: impl Into<Buffers>) -> Post {
    Post::send(message).flags(Flags::SUPPRESS)
}

fn report(adapter: &str, plan: &Plan, batch: usize, found: &Measured, out: Output) -> Result<()> {
    let &Plan { test, size, window, buffers, .. } = plan;
    let (count, seconds) = (found.count, found.elapsed.as_secs_f64());
    let rate = count as f64 / seconds;
    let (value, unit) = match test {
        Test::Latency => (1e9 / rate / 2.0, "ns"),
        Test::Rate => (rate, "messages/s"),
        Test::Bandwidth => (rate * size as f64, "bytes/s"),
    };
    let name = test.to_possible_value().expect("no test is hidden");
    let name = name.get_name();
    let mut facts = json!({
        "test": name, "adapter": adapter, "size": size,
        "value": value, "unit": unit, "count": count, "seconds": seconds,
    });
    let heading = format!("{name} of {size}-byte messages on {adapter}");
    let (millions, mebibytes) = (rate / 1e6, rate * size as f64 / f64::from(1 << 20));
    out.line(match test {
        Test::Latency => format!("{heading}: {:.3} µs one way", value / 1e3),
        Test::Rate => format!("{heading}: {millions:.3} million a second"),
        Test::Bandwidth => format!("{heading}: {mebibytes:.1} MiB/s"),
    })?;
    if test == Test::Latency {
        let shown = found.percentiles.iter().map(|(name, ns)| format!("{name} {:.3}", ns / 1e3));
        out.line(format_args!("  {} µs", Vec::from_iter(shown).join(", ")))?;
        out.line(format_args!("  {count} round trips in {seconds:.3} s"))?;
        facts["percentiles"] = Value::from_iter(found.percentiles.iter().copied());
    } else {
        out.line(format_args!(
            "  {count} messages in {seconds:.3} s; batch {batch}, window {window}, buffers {buffers}"
        ))?;
        for (field, number) in [("batch", batch), ("window", window), ("buffers", buffers)] {
            facts[field] = number.into();
        }
    }
    out.json(&facts)
}
