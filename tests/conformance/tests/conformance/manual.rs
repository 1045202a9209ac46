//! The manual names only what exists.

use std::collections::HashSet;

use dapl_conformance::Scenario;

const MANUAL: &str = include_str!("../../../../docs/conformance.md");
const TESTS: [&str; 4] = [
    include_str!("faults.rs"),
    include_str!("providers.rs"),
    include_str!("seeds.rs"),
    include_str!("../limits.rs"),
];

#[test]
fn each_of_the_twenty_faults_leads_to_a_scenario_or_a_test() {
    for fault in 1..=20 {
        let row = MANUAL.lines().find(|line| line.starts_with(&format!("| {fault} |"))).unwrap();
        let names = Vec::from_iter(row.split('`').skip(1).step_by(2));
        assert!(!names.is_empty(), "{row}");
        for name in names {
            let is_test = TESTS.iter().any(|source| source.contains(&format!("fn {name}(")));
            assert!(is_test || Scenario::all().any(|it| it.name() == name), "there is no {name}");
        }
    }
}

#[test]
fn every_scenario_has_its_own_name_and_a_documented_group() {
    let mut names = HashSet::new();
    for name in Scenario::all().map(Scenario::name) {
        let (group, _) = name.split_once('/').unwrap();
        assert!(names.insert(name) && MANUAL.contains(&format!("| `{group}/` |")), "{name}");
    }
}
