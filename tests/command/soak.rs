//! `dapl soak`.

use rustix::process::{Signal, kill_process};

use crate::{
    support::{Running, assert_dies, assert_fails, json},
    wait::eventually,
};

fn passes_on(adapter: &str) {
    let result = json(&format!("soak --seconds 2 --adapter {adapter}"));
    let faults =
        ["stops", "kills", "forks", "suspensions", "lone_suspensions", "shared_cpu_rounds"];
    for field in ["events", "bytes", "connections"].into_iter().chain(faults) {
        assert!(result[field].as_u64().unwrap() > 0, "{field}: {result}");
    }
    assert!(result["at_rest"][0]["descriptors"][1].as_u64().unwrap() > 3, "{result}");
}

#[test]
fn a_short_run_passes_on_tcp() {
    passes_on("tcp");
}

#[test]
fn a_short_run_passes_on_shm() {
    passes_on("shm");
}

#[test]
fn a_death_that_it_did_not_plan_fails_the_run_and_leaves_no_worker() {
    let mut soak = Running::start("soak --seconds 60");
    let mut workers = Vec::new();
    eventually(|| {
        workers = soak.children();
        workers.len() == 4
    });
    // Some may be victims that have gone already, but two are not.
    for &worker in &workers {
        let _ = kill_process(worker, Signal::TERM);
    }
    let (code, said) = soak.finish();
    assert!(code == Some(1) && said.contains("SIGTERM"), "{said}");
    for worker in workers {
        assert_dies(worker);
    }
}

#[test]
fn sim_is_refused() {
    assert_fails("soak --adapter sim", 1, "several processes");
}
