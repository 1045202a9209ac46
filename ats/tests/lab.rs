//! The library against a real OpenSM and a real kernel. `tests/lab/ats` and `tests/lab/arp` run
//! these one to a process, since the simulated subnet lets a process open its port only once.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use dapl_ats::{
    Administrator, Arp, Ats, Cache, Change, Error, Gid, Lease, Monitor, PKey, Publisher, Resolver,
};

const PATIENCE: Duration = Duration::from_secs(30);

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn node(number: u64) -> Gid {
    Gid::new(0xfe80 << 48, 0x0002_c900_0000_0001 | number << 16)
}

/// Runs a shell command and gives its output. These change the network, so only inside a lab.
#[track_caller]
fn sh(command: &str) -> String {
    assert!(std::env::var_os("SA_LAB_DIR").is_some(), "run this through tests/lab");
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn eventually(mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_so() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn administrator() -> Administrator {
    sh("true");
    Administrator::builder().timeout(PATIENCE).build().unwrap()
}

/// Whether OpenSM's own tool, on another host, sees a record.
fn is_on_record() -> bool {
    sh("SIM_HOST=node4 saquery -S").contains("DAPL Address Translation Service")
}

fn has_thread(name: &str) -> bool {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let mut names = threads.filter_map(|it| std::fs::read_to_string(it.path().join("comm")).ok());
    names.any(|it| it.trim() == name)
}

fn lease(seconds: u32) -> Lease {
    Lease::seconds(NonZeroU32::new(seconds).unwrap())
}

#[test]
#[ignore = "needs tests/lab/ats"]
fn a_publisher_outlasts_its_lease_and_a_restart() {
    let ats = Ats::new(&administrator());
    let publisher = Publisher::new(&ats, lease(3)).unwrap();
    publisher.publish(ip("10.0.0.1")).unwrap();
    publisher.publish(ip("fd00::1")).unwrap();
    let both = Ok(vec![ip("10.0.0.1"), ip("fd00::1")]);

    // A longer lease that nobody renews is the clock.
    ats.publish(ip("10.0.0.99"), lease(4)).unwrap();
    eventually(|| {
        assert!(ats.resolve(ip("10.0.0.1")).wait().is_ok());
        ats.resolve(ip("10.0.0.99")).wait().is_err()
    });
    assert_eq!(ats.reverse(node(1)).wait(), both);

    sh(r#""$SA_LAB" --sm restart"#);
    eventually(|| ats.reverse(node(1)).wait() == both);

    // The simulator's library deadlocks if a reply comes while the process exits. The answer to a
    // later query shows that those to the renewals and the withdrawals are in.
    assert!(has_thread("dapl-publisher"));
    drop(publisher);
    eventually(|| !has_thread("dapl-publisher"));
    eventually(|| ats.records().wait().is_ok_and(|records| records.is_empty()));
}

#[test]
#[ignore = "needs tests/lab/ats"]
fn a_dropped_publisher_withdraws() {
    let publisher = Publisher::new(&Ats::new(&administrator()), Lease::FOREVER).unwrap();
    publisher.publish(ip("10.0.0.1")).unwrap();
    assert!(is_on_record());
    drop(publisher);
    eventually(|| !is_on_record());
}

#[test]
#[ignore = "needs tests/lab/ats"]
fn look_ups_survive_the_loss_of_requests_and_of_replies() {
    let administrator = administrator();
    let ats = Ats::new(&administrator);
    ats.publish(ip("10.0.0.1"), Lease::FOREVER).unwrap();
    for lossy in ["sm", "node1"] {
        sh(&format!(r#""$SA_LAB" --console 'Error "{lossy}"[1] 30'"#));
        let before = administrator.datagrams_sent();
        for lookup in Vec::from_iter((0..100).map(|_| ats.resolve(ip("10.0.0.1")))) {
            assert_eq!(lookup.wait().unwrap().path().unwrap().dlid(), 1);
        }
        assert!(administrator.datagrams_sent() - before > 220, "nothing was lost");
        sh(&format!(r#""$SA_LAB" --console 'Error "{lossy}"[1] 0'"#));
    }
}

#[test]
#[ignore = "needs tests/lab/ats"]
fn a_paused_manager_answers_late_and_many_times() {
    let administrator = administrator();
    let ats = Ats::new(&administrator);
    ats.publish(ip("10.0.0.1"), Lease::FOREVER).unwrap();
    let (cache, before) = (Cache::new(ats), administrator.datagrams_sent());

    sh(r#""$SA_LAB" --sm pause"#);
    let lookups = Vec::from_iter((0..1000).map(|_| cache.resolve(ip("10.0.0.1"))));
    eventually(|| administrator.datagrams_sent() >= before + 3);
    sh(r#""$SA_LAB" --sm resume"#);
    assert!(lookups.into_iter().all(|lookup| lookup.wait().unwrap().gid() == node(1)));
    assert!(administrator.datagrams_sent() - before < 40, "the askers did not share one query");

    for host in 1..=4 {
        let path = administrator.path(node(host), PKey::DEFAULT).wait().unwrap();
        assert_eq!(u64::from(path.unwrap().dlid()), host);
    }
}

#[test]
#[ignore = "needs tests/lab/arp"]
fn the_device_closes_with_the_last_address_and_opens_with_the_next() {
    let monitor = Monitor::new().unwrap();
    let administrator =
        Administrator::builder().timeout(PATIENCE).follow(&monitor).build().unwrap();
    // Subscribers hear in order, so by the time that this one has, the administrator has acted.
    let (sender, changes) = mpsc::channel();
    let _subscription = monitor.subscribe(move |change| match change {
        Change::AddressAdded(local) => drop(sender.send(("add", local.clone()))),
        Change::AddressRemoved(local) => drop(sender.send(("delete", local.clone()))),
        _ => {}
    });
    let change = |verb, address: &str, prefix| {
        sh(&format!("ip address {verb} {address}/{prefix} dev ib0"));
        let mut heard = std::iter::repeat_with(|| changes.recv_timeout(PATIENCE).unwrap());
        let (heard, local) = heard.find(|(_, local)| local.address() == ip(address)).unwrap();
        assert_eq!((heard, local.interface(), local.gid()), (verb, "ib0", Some(node(1))));
    };

    assert!(!administrator.is_open());
    assert_eq!(administrator.port().wait().unwrap().gid(), node(1));
    change("delete", "fd00:1b::1", 64);
    assert!(administrator.is_open());
    change("delete", "198.18.2.1", 24);
    assert!(!administrator.is_open());
    change("add", "198.18.2.1", 24);
    eventually(|| administrator.is_open());
    assert_eq!(administrator.path(node(2), PKey::DEFAULT).wait().unwrap().unwrap().dlid(), 2);
}

#[test]
#[ignore = "needs tests/lab/arp"]
fn a_cache_notices_a_changed_neighbour_and_a_changed_address() {
    sh("ip neighbour flush dev ib0");
    let monitor = Monitor::new().unwrap();
    let arp = Arp::builder(&monitor).timeout(PATIENCE).build().unwrap();
    let for_ever = Cache::builder().lifetime(Duration::MAX).negative_lifetime(Duration::MAX);
    let cache = for_ever.follow(&monitor).build(arp);
    let peer = ip("198.18.2.2");
    let gid = || cache.resolve(peer).wait().map(|route| route.gid());
    assert_eq!(gid(), Ok(node(2)));

    let node3 = "80:00:00:50:fe:80:00:00:00:00:00:00:00:02:c9:00:00:03:00:01";
    sh(&format!("ip neighbour replace {peer} dev ib0 lladdr {node3} nud permanent"));
    eventually(|| gid() == Ok(node(3)));
    sh(&format!("ip neighbour delete {peer} dev ib0"));
    eventually(|| gid() == Ok(node(2)));

    sh("ip address delete 198.18.2.1/24 dev ib0");
    eventually(|| gid() == Err(Error::NoRoute(peer)));
    sh(&format!("ip address add {peer}/24 dev ib0"));
    eventually(|| gid() == Ok(node(1)));
    sh(&format!("ip address delete {peer}/24 dev ib0; ip address add 198.18.2.1/24 dev ib0"));
    eventually(|| gid() == Ok(node(2)));
}

#[test]
#[ignore = "needs tests/lab/ats"]
fn a_manual_monitor_catches_up_after_an_overrun() {
    sh("true");
    let monitor = Monitor::manual().unwrap();
    let (sender, changes) = mpsc::channel();
    let _subscription = monitor.subscribe(move |change| drop(sender.send(change.clone())));
    // Each notice takes more than 256 bytes of the socket's buffer.
    let room: usize = sh("cat /proc/sys/net/core/rmem_default").trim().parse().unwrap();
    let churn = "address add 10.9.0.1/32 dev lo\naddress delete 10.9.0.1/32 dev lo";
    let last = "address add 10.9.0.2/32 dev lo";
    sh(&format!("{{ yes '{churn}' | head -n {}; echo {last}; }} | ip -batch -", room / 512 * 2));

    assert!(changes.try_recv().is_err(), "nothing happens until it is dispatched");
    monitor.dispatch().unwrap();
    let [Change::Overrun, Change::AddressAdded(local)] = &Vec::from_iter(changes.try_iter())[..]
    else {
        panic!("expected an overrun and the net change");
    };
    assert_eq!(local.address(), ip("10.9.0.2"));
}
