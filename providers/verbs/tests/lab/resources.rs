//! Descriptors, memory and completion queues.

use std::fs;

use dapl_evd::{Change, Disconnect, Error, Progress};
use dapl_verbs::Verbs;

use crate::rig::{DEPTH, Host, INTERFACES, PATIENCE, says};

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The bytes that are allocated, by Rust and by the C libraries, and the device's mappings.
#[allow(unsafe_code)]
fn memory() -> (usize, usize) {
    let maps = fs::read_to_string("/proc/self/maps").unwrap().matches("/dev/infiniband").count();
    // SAFETY: it has no conditions.
    let heap = unsafe { libc::mallinfo2() };
    (heap.uordblks + heap.hblkhd, maps)
}

/// Makes 200 connections, many at once, and then measures the heap over 800 more, a few at once.
///
/// With no leak the heap still varies, by up to 2 KB for each endpoint of a round. Buffers grow to the
/// largest batch that chance has brought, and an endpoint is freed a little after its final event.
fn churn(interface: &str) {
    const MANY: usize = 50;
    const FEW: usize = 5;
    let mut host = Host::open(interface, 2 * MANY * DEPTH);
    let (lane, idle) = (host.adapter.lane().clone(), descriptors());
    let mut run_round = |round: usize, count| {
        let clients = host.pairs(&lane, count);
        assert_eq!(descriptors(), idle);
        let how = [Disconnect::Abrupt, Disconnect::Graceful][round % 2];
        for client in &clients {
            host.endpoints[client].0.disconnect(how);
        }
        let endings = host.all_ended();
        assert!(endings.iter().all(|it| it.change() == Change::Disconnected), "{endings:?}");
    };
    for round in 0..200 / MANY {
        run_round(round, MANY);
    }
    let after_rounds = Vec::from_iter((0..=800 / FEW).map(|round| {
        run_round(round, FEW);
        memory()
    }));
    // 32 bytes an endpoint would show.
    let (early, last) = (after_rounds[0], after_rounds[800 / FEW]);
    println!("heap and mappings before 800 connections {early:?}, and after {last:?}");
    assert!(last.0 < early.0 + 1600 * 32 && last.1 <= early.1, "{after_rounds:?}");
    assert_eq!(descriptors(), idle);
}

#[test]
#[ignore = "needs rdma-vm"]
fn a_thousand_roce_connections_leave_nothing_behind() {
    churn("lab0");
}

#[test]
#[ignore = "needs rdma-vm"]
fn a_thousand_iwarp_connections_leave_nothing_behind() {
    churn("lab1");
}

#[test]
#[ignore = "needs rdma-vm"]
fn a_device_is_open_only_while_it_is_used() {
    let before = descriptors();
    assert!(dapl_verbs::ports().unwrap().len() >= 2);
    assert_eq!(descriptors(), before);
    let pool = Host::over(Verbs::open("lab0").unwrap(), Progress::Manual, 1).pool;
    // librdmacm keeps a context of its own. A context is a device file and a queue of events.
    assert_eq!(descriptors(), before + 4);
    drop(pool);
    assert_eq!(descriptors(), before + 2);
}

#[test]
#[ignore = "needs rdma-vm"]
fn full_work_queues_fit_in_the_completion_queues() {
    const COUNT: usize = 12;
    let mut sender = Host::open("lab0", 2 * COUNT * DEPTH);
    let mut reader = Host::over(Verbs::open("lab0").unwrap(), Progress::Manual, 2 * COUNT * DEPTH);
    let clients: Vec<_> = (0..COUNT).map(|_| sender.dial(reader.listener.qualifier())).collect();
    for _ in 0..COUNT {
        reader.request().accept(reader.endpoint(PATIENCE), &[]).unwrap();
    }
    reader.until(|host| host.established == COUNT);

    // Nothing polls the reader's lane until every slot of both its queues has a completion.
    let servers: Vec<_> = reader.endpoints.keys().copied().collect();
    for _ in 0..DEPTH {
        for &server in &servers {
            reader.send(server);
        }
        for &client in &clients {
            sender.send(client);
        }
    }
    sender.until(|host| host.successes == 2 * COUNT * DEPTH);
    reader.until(|host| host.successes == 2 * COUNT * DEPTH);
    assert_eq!(reader.notices, []);
}

#[test]
#[ignore = "needs rdma-vm, an unprivileged user and `ulimit -l 64`"]
fn a_locked_memory_limit_is_named_and_leaves_the_adapter_working() {
    for interface in INTERFACES {
        let mut host = Host::open(interface, 32);
        let refused = host.adapter.zone().register(vec![1u8; 1 << 20]).unwrap_err();
        says(&refused, "cannot pin 1048576 bytes");
        says(&refused, "limit is 65536 bytes; raise it with `ulimit -l`");
        assert_eq!(refused.into_inner(), vec![1; 1 << 20]);
        assert!(matches!(
            host.adapter.pool(256, 4096),
            Err(Error::LockedMemory { limit: 65536, .. })
        ));

        let client = host.pairs(&host.adapter.lane().clone(), 1)[0];
        host.send(client);
        host.until(|host| host.successes == 2);
        host.endpoints[&client].0.disconnect(Disconnect::Graceful);
        assert_eq!(host.all_ended().len(), 2);
    }
}
