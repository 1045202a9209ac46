//! A provider that breaks its contract.

use std::panic::{AssertUnwindSafe, catch_unwind};

use dapl_evd::{
    Change, Evd, Event, Progress,
    provider::{ConnectionKey, End, Ticket, Verdict},
};

use crate::support::Bench;

#[test]
fn a_provider_that_panics_during_delivery_loses_no_final_event() {
    let (bench, evd) = (Bench::new(Progress::Manual), Evd::new(4));
    let [ended, breached] = [(); 2].map(|()| bench.connect(&evd, 0));
    // The first is delivered and forgotten. The library then has to disconnect the second.
    bench.wire.0.lock().unwrap().panics_to_disconnect = true;
    bench.wire.0.lock().unwrap().script = Some(|context| {
        let mut first = context.connection(ConnectionKey(0)).unwrap();
        first.end(End::Disconnected);
        first.drained();
        context.connection(ConnectionKey(1)).unwrap().complete_request(Ticket(0), Verdict::Done);
    });
    assert!(catch_unwind(AssertUnwindSafe(|| evd.dequeue())).is_err());

    let expected = [(ended.id(), Change::Disconnected), (breached.id(), Change::Broken)];
    drop(breached);
    for expected in expected {
        let Some(Event::Connection(event)) = evd.dequeue().unwrap() else { panic!("it is lost") };
        assert_eq!((event.endpoint(), event.change()), expected);
    }
}

#[test]
fn a_provider_that_knows_of_no_tuning_or_vectors_refuses_the_one_and_ignores_the_other() {
    let (bench, evd) = (Bench::new(Progress::Manual), Evd::new(4));
    let tuned = bench.adapter.endpoint(&evd).tuning(dapl_evd::Tuning::new().dscp(26)).build();
    assert!(matches!(tuned, Err(dapl_evd::Error::InvalidSetting { .. })));
    bench.adapter.new_lane_on_vector(7).unwrap();
}
