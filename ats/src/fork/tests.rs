use std::num::NonZeroU32;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::task::{Context, Poll, Waker};
use std::{env, fs, thread};

use crate::address::ip;
use crate::sa::fake::Subnet;
use crate::testing::{PATIENCE, eventually, gid};
use crate::*;

/// Runs `test` in a process with no other test, whose threads would be counted, and would hold the
/// standard library's locks at a fork.
fn alone(test: impl FnOnce()) {
    if env::var_os("DAPL_TEST_ALONE").is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    let output = command.env("DAPL_TEST_ALONE", "1").output().unwrap();
    let [said, complained] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && said.contains("1 passed"), "{said}{complained}");
}

/// A forked child, which is killed when this is dropped.
struct Child(libc::pid_t);

impl Child {
    /// The child runs `work` on its copy of `inherited`, and the parent gets its own back.
    fn fork<T>(inherited: T, work: impl FnOnce(T)) -> (Self, T) {
        // SAFETY: the child runs only what is meant to work after a fork, and never returns.
        unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::alarm(4 * PATIENCE.as_secs() as u32);
                libc::_exit(catch_unwind(AssertUnwindSafe(|| work(inherited))).is_err().into());
            }
            assert!(pid > 0);
            (Self(pid), inherited)
        }
    }

    fn lingering() -> Self {
        Self::fork((), |()| thread::sleep(4 * PATIENCE)).0
    }

    fn assert_succeeds(self) {
        let mut status = -1;
        // SAFETY: the place is valid.
        unsafe { libc::waitpid(self.0, &mut status, 0) };
        std::mem::forget(self);
        assert_eq!(status, 0);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: the process is ours, and has not been waited for.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
    }
}

fn has_thread(name: &str) -> bool {
    let names = fs::read_dir("/proc/self/task").unwrap().map(|it| it.unwrap().path().join("comm"));
    names.flat_map(fs::read_to_string).any(|found| found.trim() == name)
}

#[track_caller]
fn assert_forked<T>(outcome: Result<T>) {
    assert!(outcome.is_err_and(|error| error == Error::Forked));
}

#[test]
fn a_child_neither_uses_nor_withdraws_what_its_parent_has_published() {
    alone(|| {
        let (subnet, address) = (Subnet::new(), ip("10.0.0.2"));
        let ats = Ats::new(&subnet.host(2));
        let publisher = Publisher::new(&ats, Lease::seconds(NonZeroU32::MIN)).unwrap();
        publisher.publish(address).unwrap();
        let published = subnet.state().requests.len();
        eventually(|| subnet.state().requests.len() > published);

        let (child, (publisher, ats, state)) =
            Child::fork((publisher, ats, subnet.state()), |(publisher, ats, state)| {
                let requests = state.requests.len();
                drop(state);
                assert_forked(publisher.publish(address));
                assert_forked(publisher.withdraw(address));
                assert!(publisher.failure().unwrap().to_string().contains("fork"));
                assert_forked(ats.resolve(address).wait());
                assert_forked(ats.records().wait());
                assert_forked(ats.withdraw(address));
                assert_forked(Publisher::new(&ats, Lease::FOREVER));
                drop((publisher, ats));
                let state = subnet.state();
                assert_eq!((state.requests.len(), state.records.len()), (requests, 1));
                assert_eq!(state.closed, 0);
                drop(state);

                let own = Ats::new(&subnet.host(3));
                assert_eq!(own.resolve(address).wait().unwrap().gid(), subnet.gid(2));
                own.publish(ip("10.0.0.3"), Lease::FOREVER).unwrap();
            });
        drop(state);
        child.assert_succeeds();
        publisher.withdraw(address).unwrap();
        assert_eq!(ats.records().wait(), Ok(Vec::new()));
    });
}

#[test]
fn a_child_leaves_its_parents_resolvers_alone_and_makes_its_own() {
    alone(|| {
        let address = ip("127.0.0.1");
        let is_answer = |lookup: Lookup<Route>| lookup.wait().unwrap_err().is_negative_answer();
        let monitor = Monitor::new().unwrap();
        // A thread gets its name only once it runs.
        eventually(|| has_thread("dapl-monitor"));
        let arp = Arp::builder(&monitor).build().unwrap();
        let cache = Cache::new(Table::from_iter([(address, Route::new(gid(1)))]));
        assert!(cache.resolve(address).wait().is_ok() && is_answer(arp.resolve(address)));
        let (reply, pending) = Lookup::<()>::pending();
        pending.clone().on_answer(|answer| assert_eq!(answer, Ok(())));
        let inherited = (monitor, arp, cache, reply, pending);

        let (child, (_monitor, arp, _, reply, _)) =
            Child::fork(inherited, |(monitor, arp, cache, reply, mut pending)| {
                assert_forked(monitor.dispatch());
                assert_forked(Arp::builder(&monitor).build());
                assert_forked(Administrator::builder().follow(&monitor).build());
                let follower = Cache::builder().follow(&monitor).build(Table::new());
                for resolver in [&arp as &dyn Resolver, &cache, &follower] {
                    resolver.invalidate(address);
                    assert_forked(resolver.resolve(address).wait());
                    assert_forked(resolver.reverse(gid(1)).wait());
                }
                let context = &mut Context::from_waker(Waker::noop());
                let polled = std::pin::Pin::new(&mut pending).poll(context);
                assert_eq!(polled, Poll::Ready(Err(Error::Forked)));
                let (tell, told) = mpsc::channel();
                pending.on_answer(move |answer| tell.send(answer).unwrap());
                assert_forked(told.try_recv().unwrap());
                drop((monitor, arp, cache, reply, follower));
            });
        child.assert_succeeds();
        assert!(has_thread("dapl-monitor") && is_answer(arp.resolve(address)));
        reply.send(Ok(()));

        // Every thread has started by now, which the standard library needs for the child's own.
        let make_its_own = |()| {
            let arp = Arp::builder(&Monitor::new().unwrap()).build().unwrap();
            assert!(is_answer(Cache::new(arp).resolve(address)));
        };
        Child::fork((), make_its_own).0.assert_succeeds();
    });
}

#[test]
fn a_child_that_lingers_holds_neither_a_ports_lock_nor_a_thread() {
    alone(|| {
        let (subnet, monitor) = (Subnet::new(), Monitor::new().unwrap());
        eventually(|| has_thread("dapl-monitor"));
        // The first request goes out while the port's lock is held.
        let mut child = None;
        subnet.state().tamper = Some(Box::new(move |reply| {
            child.get_or_insert_with(Child::lingering);
            vec![reply]
        }));
        let ats = Ats::new(&subnet.host(2));
        ats.publish(ip("10.0.0.2"), Lease::FOREVER).unwrap();
        ats.publish(ip("10.0.0.3"), Lease::FOREVER).unwrap();
        drop(monitor);
        eventually(|| !has_thread("dapl-monitor"));
        subnet.state().tamper = None;
    });
}

#[test]
fn a_table_works_in_a_child_that_was_forked_amid_edits() {
    let (table, address, is_done) = (Table::new(), ip("10.0.0.2"), AtomicBool::new(false));
    table.insert(address, Route::new(gid(2)));
    alone(|| {
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    table.insert(address, Route::new(gid(2)));
                }
            });
            let look_up = |()| assert!(table.resolve(address).wait().is_ok());
            let children = Vec::from_iter((0..20).map(|_| Child::fork((), look_up).0));
            is_done.store(true, Relaxed);
            for child in children {
                child.assert_succeeds();
            }
        });
    });
}
