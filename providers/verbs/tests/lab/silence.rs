//! The keep-alive of idle connections.

use std::{fs, thread, time::Duration};

use dapl_evd::{Disconnect, Progress, State};
use dapl_verbs::{Config, Verbs};

use crate::{
    card::{Card, Fault, Profile},
    rig::{Host, PATIENCE, add_device, run, says},
};

const SILENCE: Duration = Duration::from_secs(2);

fn watchful(name: &str, buffers: usize) -> Host {
    Host::with(name, &Config::new().silence_timeout(SILENCE), buffers)
}

/// A host that sends no probe, and whose program runs only when the test says.
fn passive(name: &str, buffers: usize) -> Host {
    let verbs = Verbs::open_with(name, &Config::new().silence_timeout(Duration::MAX)).unwrap();
    Host::over(verbs, Progress::Manual, buffers)
}

fn connect(client: &mut Host, server: &mut Host) {
    let (address, port) = (server.adapter.info().address, server.listener.qualifier());
    let wanted = client.established + 1;
    client.endpoint(PATIENCE).connect(address, port, &[]).unwrap();
    // A lane with no helper must be driven to its end of the handshake.
    let _driven = client.adapter.subscribe(&server.evd, 0);
    server.request().accept(server.endpoint(PATIENCE), &[]).unwrap();
    server.until(|host| host.established == wanted);
    client.until(|host| host.established == wanted);
}

#[test]
#[ignore = "needs rdma-vm"]
fn an_idle_connection_notices_that_its_peers_host_has_died() {
    let mut hosts = Vec::new();
    for (kind, subnet) in [("rxe", 52), ("siw", 53)] {
        let (name, peer) = (format!("silent{subnet}"), format!("198.18.{subnet}.2"));
        add_device(&name, kind, subnet);
        run(&format!("ip address add {peer}/24 dev {name}"));
        let (mut dialler, mut acceptor) = (watchful(&name, 32), watchful(&name, 32));
        let (mut server, mut client) = (passive(&peer, 32), passive(&peer, 32));
        connect(&mut dialler, &mut server);
        connect(&mut client, &mut acceptor);
        // Nothing says that it has gone: what is sent to it now leaves by a dummy interface.
        run(&format!("ip address delete {peer}/24 dev {name}"));
        hosts.push(([dialler, acceptor], server, client));
    }
    for host in hosts.iter_mut().flat_map(|it| &mut it.0) {
        says(host.ending(), "has not answered the keep-alive of the `silence_timeout`");
    }
}

#[test]
#[ignore = "needs rdma-vm"]
fn a_host_that_answers_keeps_its_connection_while_its_program_does_nothing() {
    // Chelsio is the strictest about empty requests.
    let card = Card::imitate(Profile::Cxgb4);
    let mut pairs = ["lab0", "lab1"].map(|name| (watchful(name, 32), passive(name, 32)));
    for (client, server) in &mut pairs {
        connect(client, server);
    }
    card.clear_calls();
    thread::sleep(2 * SILENCE);
    assert!(card.calls("ibv_post_send").len() >= 4, "too few probes");
    for (client, server) in &mut pairs {
        let (&id, (endpoint, _)) = client.endpoints.iter().next().unwrap();
        assert_eq!(endpoint.state(), State::Connected);
        assert!(client.evd.is_empty() && server.evd.dequeue().unwrap().is_none());
        client.send(id);
        client.endpoints[&id].0.disconnect(Disconnect::Graceful);
        assert_eq!((server.ending(), server.successes), ("disconnected".into(), 1));
    }
}

#[test]
#[ignore = "needs rdma-vm"]
fn a_peer_that_serves_no_reads_gets_none_from_irdma() {
    const READ: i64 = rdma_sys::ibv_wr_opcode::IBV_WR_RDMA_READ as i64;
    let card = Card::imitate(Profile::IrdmaIwarp);
    let (mut client, mut server) = (passive("lab1", 32), watchful("lab1", 32));
    card.inject(Fault::NoReads, 1);
    connect(&mut client, &mut server);
    card.clear_calls();
    while card.calls("ibv_post_send").is_empty() {
        thread::sleep(SILENCE / 20);
    }
    server.endpoints.values().next().unwrap().0.disconnect(Disconnect::Graceful);
    let _driven = client.adapter.subscribe(&server.evd, 0);
    assert_eq!(server.ending(), "disconnected");
    assert!(card.calls("ibv_post_send").iter().all(|it| it.get("opcode") != READ));
}

/// How often the only helper thread has gone to sleep.
fn helpers_sleeps() -> usize {
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let mut all = threads.filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
    let status = all.find(|status| status.starts_with("Name:\tdapl")).unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

/// With a second CPU, Soft-RoCE may answer from there. If that one is held up, the answer is late, and
/// rightly wakes the lane again.
#[test]
#[ignore = "needs rdma-vm"]
fn idle_connections_share_the_wake_ups_of_their_lane_on_one_cpu() {
    const CONNECTIONS: usize = 30;
    let card = Card::imitate(Profile::Rxe);
    let [mut client, mut server] = [watchful, passive].map(|open| open("lab0", 8 * CONNECTIONS));
    for _ in 0..CONNECTIONS {
        connect(&mut client, &mut server);
    }
    // The count starts and ends half way between two turns.
    card.clear_calls();
    while card.calls("ibv_post_send").is_empty() {
        thread::sleep(SILENCE / 20);
    }
    thread::sleep(SILENCE / 4);
    card.clear_calls();
    let before = helpers_sleeps();
    thread::sleep(2 * SILENCE);
    let sleeps = helpers_sleeps() - before;
    let periods = card.calls("ibv_post_send").len().div_ceil(CONNECTIONS);
    println!("{sleeps} wake-ups in {periods} periods");
    assert!((1..=5).contains(&periods), "{periods}");
    assert!(sleeps <= periods, "{sleeps} wake-ups in {periods} periods");
}
