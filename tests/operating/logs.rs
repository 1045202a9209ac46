//! What a subscriber gets.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fmt,
    pin::pin,
    sync::Once,
    task::{self, Poll, Waker},
};

use dapl::{
    Adapter, AsyncKind, Change, Disconnect, Endpoint, Error, ErrorKind, Evd, Handler, Policy,
    Progress, State,
    provider::{ConnectionKey, Context, End},
};
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
    span,
};

use crate::{
    link::{ADAPTERS, Outcome},
    rig::{Rig, next_change},
    wait::eventually,
    wire::Bench,
};

#[derive(Debug)]
struct Record {
    level: Level,
    target: &'static str,
    fields: BTreeMap<&'static str, String>,
}

impl Visit for Record {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

thread_local! {
    /// The adapter that this thread's test watches, and what has been logged on the thread.
    static CAPTURED: RefCell<Option<(Adapter, Vec<Record>)>> = const { RefCell::new(None) };
}

/// It locks the watched adapter's lanes, and so would hang if it were called with one locked.
struct Capture;

impl Subscriber for Capture {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        let (level, target) = (*event.metadata().level(), event.metadata().target());
        let mut record = Record { level, target, fields: BTreeMap::new() };
        event.record(&mut record);
        CAPTURED.with_borrow_mut(|captured| {
            if let Some((adapter, records)) = captured {
                adapter.counters();
                records.push(record);
            }
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// What is logged during `act`. The adapter has no thread of its own.
fn logged(adapter: &Adapter, act: impl FnOnce() -> Outcome) -> Outcome<Vec<Record>> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing::subscriber::set_global_default(Capture).unwrap());
    CAPTURED.set(Some((adapter.clone(), Vec::new())));
    let outcome = act();
    let (_, records) = CAPTURED.take().ok_or("nothing was captured")?;
    outcome.map(|()| records)
}

/// The records of one endpoint, each of which must name its adapter and its peer.
fn story(records: &[Record], adapter: &Adapter, endpoint: &Endpoint) -> Vec<String> {
    let (id, (peer, qualifier)) = (endpoint.id().to_string(), endpoint.peer().unwrap());
    let tell = |Record { level, target, fields }: &Record| {
        assert_eq!((*target, &fields["adapter"]), ("dapl::connection", &adapter.info().name));
        assert_eq!(fields["peer"], peer.to_string());
        assert_eq!(fields["peer_qualifier"], qualifier.to_string());
        let parts = ["message", "change", "kind", "cause"].map(|name| fields.get(name));
        format!("{level} {}", itertools::join(parts.into_iter().flatten(), " | "))
    };
    records.iter().filter(|it| it.fields.get("endpoint") == Some(&id)).map(tell).collect()
}

fn warnings(records: &[Record]) -> usize {
    records.iter().filter(|record| record.level <= Level::WARN).count()
}

#[test]
fn a_connection_that_ends_well_logs_its_steps_at_debug() -> Outcome {
    for name in ADAPTERS {
        let rig = Rig::open(name)?;
        let [client, server] = rig.endpoints()?;
        let records = logged(&rig.adapter, || {
            rig.join(&client, &server)?;
            client.disconnect(Disconnect::Graceful);
            next_change(&rig.near).and(next_change(&rig.far)).map(drop)
        })?;
        for (endpoint, start) in [(&client, "DEBUG connecting"), (&server, "DEBUG accepting")] {
            let expected = [start, "DEBUG established", "DEBUG disconnected"];
            assert_eq!(story(&records, &rig.adapter, endpoint), expected, "on {name}");
        }
        assert_eq!(records.len(), 6, "{records:#?}");
    }
    Ok(())
}

#[test]
fn each_end_of_a_broken_connection_warns_once_with_a_handler_or_without() -> Outcome {
    struct Ignore;
    impl Handler for Ignore {}
    for name in ADAPTERS {
        let rig = Rig::open(name)?;
        let [client, server] = rig.endpoints()?;
        rig.join(&client, &server)?;
        rig.near.set_handler(Ignore, Policy::Serial)?;
        let mut cause = String::new();
        let records = logged(&rig.adapter, || {
            server.recv(vec![0; 4])?;
            client.send(b"too long")?;
            cause = format!("{:#}", next_change(&rig.far)?.cause().ok_or("no cause")?);
            eventually(|| !rig.adapter.lane().poll() && client.counters().connections == 0);
            Ok(())
        })?;
        let failure = "WARN connection failed | Broken | broken | ";
        assert_eq!(story(&records, &rig.adapter, &server), [format!("{failure}{cause}")]);
        assert!(
            matches!(&story(&records, &rig.adapter, &client)[..], [it] if it.starts_with(failure))
        );
        assert_eq!(records.len(), 2, "{records:#?}");
    }
    Ok(())
}

#[test]
fn a_failed_attempt_warns_once_and_shows_no_private_data() -> Outcome {
    for name in ADAPTERS {
        let rig = Rig::open(name)?;
        let [rejected, refused] = rig.endpoints()?;
        let mut cause = String::new();
        let records = logged(&rig.adapter, || {
            rig.dial(&rejected)?;
            let unanswered = rig.incoming()?;
            rig.dial(&refused)?;
            cause = format!("{:#}", next_change(&rig.far)?.cause().ok_or("no cause")?);
            unanswered.reject(b"secret")?;
            next_change(&rig.near).map(drop)
        })?;
        for (endpoint, end) in [
            (&rejected, format!("Rejected | refused | {}", Error::Rejected)),
            (&refused, format!("Refused | refused | {cause}")),
        ] {
            let expected = ["DEBUG connecting".into(), format!("WARN connection failed | {end}")];
            assert_eq!(story(&records, &rig.adapter, endpoint), expected, "on {name}");
        }
        let [full] = Vec::from_iter(records.iter().filter(|it| it.target == "dapl::listener"))[..]
        else {
            panic!("{records:#?}")
        };
        assert_eq!((full.level, &*full.fields["cause"]), (Level::DEBUG, "the backlog is full"));
        assert_eq!((records.len(), warnings(&records)), (5, 2), "{records:#?}");
    }
    Ok(())
}

#[test]
fn a_connect_that_is_refused_at_the_call_is_no_warning() -> Outcome {
    let rig = Rig::open("tcp:127.0.0.1")?;
    let [client, _] = rig.endpoints()?;
    let records = logged(&rig.adapter, || {
        assert!(client.connect(rig.adapter.info().address, 1 << 40, &[]).is_err());
        assert_eq!(client.state(), State::Unconnected);
        drop(client);
        Ok(())
    })?;
    let steps = records.iter().map(|it| (&*it.fields["message"], it.fields.contains_key("cause")));
    assert_eq!(Vec::from_iter(steps), [("connecting", false), ("not started", true)]);
    assert_eq!(warnings(&records), 0);
    Ok(())
}

#[test]
fn a_stranger_on_a_tcp_port_is_no_warning() -> Outcome {
    use std::io::Write;
    let rig = Rig::open("tcp:127.0.0.1")?;
    let port = rig.adapter.info().address.with_port(rig.listener.qualifier().try_into()?);
    let mut stranger = std::net::TcpStream::connect(port)?;
    let records = logged(&rig.adapter, || {
        stranger.write_all(b"GET /\x1b[2J HTTP/1.1\r\nHost: here\r\n\r\n")?;
        eventually(|| !rig.adapter.lane().poll() && rig.adapter.counters().async_events == 1);
        Ok(())
    })?;
    let kinds = Vec::from_iter(records.iter().map(|it| (it.level, it.target)));
    assert_eq!(kinds, [(Level::DEBUG, "dapl::listener"), (Level::DEBUG, "dapl::adapter")]);
    assert_eq!(records[0].fields["peer_qualifier"], stranger.local_addr()?.port().to_string());
    Ok(())
}

#[test]
fn any_providers_failure_is_logged_with_the_peers_text_escaped() -> Outcome {
    const TEXT: &str = "a\nWARN b\x1b[2J";
    fn fail(context: &mut Context, cause: Error) {
        context.report(AsyncKind::PortDown, 9);
        let mut connection = context.connection(ConnectionKey(0)).unwrap();
        connection.end(End::Broken(cause));
        connection.drained();
    }
    let ours: fn(&mut Context) = |context| fail(context, Error::Terminated(TEXT.into()));
    let its_own: fn(&mut Context) = |context| fail(context, Error::new(ErrorKind::Other, TEXT));
    for (script, opening) in [(ours, "the peer ended the connection: "), (its_own, "")] {
        let (bench, evd) = (Bench::new(Progress::Manual), Evd::new(4));
        let endpoint = bench.connect(&evd, 0);
        bench.wire.0.lock().unwrap().script = Some(script);
        let records = logged(&bench.adapter, || {
            assert_eq!(next_change(&evd)?.change(), Change::Broken);
            Ok(())
        })?;
        let cause = r"a\nWARN b\u{1b}[2J";
        let expected = format!("WARN connection failed | Broken | broken | {opening}{cause}");
        assert_eq!(story(&records, &bench.adapter, &endpoint), [expected]);
        let Record { level, target, fields } = &records[0];
        assert_eq!((*level, *target), (Level::WARN, "dapl::adapter"));
        assert_eq!(fields["event"], "PortDown");
    }
    Ok(())
}

#[test]
fn a_stream_whose_peer_breaks_the_protocol_warns_once() -> Outcome {
    let rig = Rig::open("shm")?;
    let [_, server] = rig.endpoints()?;
    let peer = rig.adapter.info().address.with_port(rig.listener.qualifier().try_into()?);
    let mut cause = String::new();
    let records = logged(&rig.adapter, || {
        let mut connect = pin!(dapl::net::Stream::connect(&rig.adapter, peer));
        let mut context = task::Context::from_waker(Waker::noop());
        eventually(|| {
            rig.adapter.lane().poll();
            if let Ok(Some(dapl::Event::Incoming(incoming))) = rig.requests.dequeue() {
                incoming.accept(&server, b"no hello").unwrap();
            }
            let Poll::Ready(outcome) = connect.as_mut().poll(&mut context) else { return false };
            cause = outcome.unwrap_err().to_string();
            true
        });
        Ok(())
    })?;
    let is_clients = |it: &&Record| it.fields["endpoint"] != server.id().to_string();
    let [warning] =
        Vec::from_iter(records.iter().filter(|it| it.level == Level::WARN).filter(is_clients))[..]
    else {
        panic!("{records:#?}")
    };
    assert_eq!((warning.target, &warning.fields["cause"]), ("dapl::connection", &cause));
    assert_eq!(warning.fields["peer_qualifier"], peer.port().to_string());
    Ok(())
}
