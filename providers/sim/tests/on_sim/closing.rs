//! Closing an adapter with everything in use.

use std::thread;

use dapl_evd::{Buffers, Error, Progress, State};

use crate::rig::{LONG, Outcome, QUALIFIER, Rig, describe, each_seed, told};

#[test]
fn every_endpoint_ends_and_later_calls_are_refused() -> Outcome {
    each_seed(20, |rig| {
        let ((_client, server), adapter) = (rig.connect()?, rig.server.host.adapter());
        let (idle, caller) = (rig.server.endpoint().build()?, rig.client.endpoint().build()?);
        let unanswered = rig.dial(&caller)?;
        rig.server.receive(&server, [0])?;
        rig.server.send(&server, [0])?;
        adapter.close();
        adapter.close();
        let expected = ["Send 0 Flushed", "Receive 0 Flushed", "disconnected", "disconnected"];
        let mut heard = told(&rig.server.evd);
        heard.sort_by_key(|event| event == "disconnected");
        assert_eq!(heard, expected);
        assert_eq!((server.state(), idle.state()), (State::Ended, State::Ended));
        assert!(server.send(Buffers::new()).is_err());
        assert!(matches!(adapter.listen(0, &rig.requests), Err(Error::Closed)));
        assert!(matches!(adapter.new_lane(), Err(Error::Closed)));
        assert!(matches!(rig.server.endpoint().build(), Err(Error::Closed)));
        rig.server.evd.close()?;
        rig.requests.close()?;

        drop(unanswered.accept(&idle, &[]).unwrap_err());
        let late = rig.client.endpoint().build()?;
        late.connect(rig.server.host.address(), QUALIFIER, &[])?;
        rig.fabric.settle();
        let mut heard = told(&rig.client.evd);
        heard.sort();
        assert_eq!(heard, ["disconnected", "refused", "rejected"]);
        Ok(())
    })
}

#[test]
fn a_blocked_waiter_gets_the_final_event() -> Outcome {
    for progress in [Progress::Automatic, Progress::Manual] {
        let rig = Rig::live(progress)?;
        let (_pair, evd) = (rig.connect()?, &rig.server.evd);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| evd.wait(LONG));
            while !matches!(evd.dequeue(), Err(Error::Busy)) {
                thread::yield_now();
            }
            rig.server.host.adapter().close();
            assert_eq!(describe(&waiter.join().unwrap().unwrap()), "disconnected");
        });
    }
    Ok(())
}
