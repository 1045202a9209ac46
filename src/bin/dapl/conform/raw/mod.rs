//! `dapl conform --raw`: grades the events of a DAT library as that library delivers them.
//!
//! The [`parent`] starts a process for each case. There a [scenario](scenarios) makes its calls on a
//! [`rig`], and the [`recorder`] shows their [`trace`] to the [`judge`]. What the judge finds goes
//! back as a [`message`] at once, so that a crash loses nothing.

mod judge;
mod memory;
mod message;
mod parent;
mod process;
mod recorder;
mod rig;
mod rule;
mod scenarios;
mod trace;

use anyhow::{Context, Result, ensure};
use dapl_dat::libdat::Ia;
use serde_json::json;

use self::{
    message::{Message, Sender},
    recorder::{Recorder, Stop},
    rule::Rule,
    scenarios::Scenario,
    trace::Layout,
};
use super::args::Args;
use crate::{child, output::Output};

pub(super) fn run(args: &Args, out: Output) -> Result<()> {
    if args.attached {
        return run_attached(args);
    }
    let cases = select(&args.filters)?;
    if args.list {
        return list(&cases, out);
    }
    line_name(args.adapter_name())?;
    parent::run(args, &cases, out)
}

/// The `NAME` of `dat:NAME`. It is empty for a bare `dat`, which stands for the first line.
fn line_name(adapter: &str) -> Result<&str> {
    let adapter = adapter.trim_end_matches(|c: char| c == ',' || c.is_whitespace());
    ensure!(!adapter.contains(','), "--raw calls the DAT library itself, so it takes no settings");
    let is_separator = |c: char| c == ':' || c.is_whitespace();
    let (kind, name) = adapter.split_at(adapter.find(is_separator).unwrap_or(adapter.len()));
    let is_dat = kind.eq_ignore_ascii_case("dat");
    ensure!(is_dat, "--raw grades a line of dat.conf: give --adapter dat:NAME");
    Ok(name.trim_start().strip_prefix(':').unwrap_or(name).trim_start())
}

/// The cases that any of `filters` selects, or with no filter all.
fn select(filters: &[String]) -> Result<Vec<(&'static Scenario, Layout)>> {
    let selects = |filter: &str, (scenario, layout): (&Scenario, Layout)| {
        let fits = |word: &str| scenario.name.contains(word) || word == layout.to_string();
        filter.to_lowercase().split(|c: char| c.is_whitespace() || ",()".contains(c)).all(fits)
    };
    for filter in filters {
        let is_used = scenarios::cases().any(|case| selects(filter, case));
        ensure!(is_used, "no scenario matches {filter:?}: see `dapl conform --raw --list`");
    }
    let wanted = |&case: &_| filters.is_empty() || filters.iter().any(|it| selects(it, case));
    Ok(scenarios::cases().filter(wanted).collect())
}

fn list(cases: &[(&Scenario, Layout)], out: Output) -> Result<()> {
    let mut scenarios = Vec::from_iter(cases.iter().map(|case| case.0));
    scenarios.dedup_by_key(|scenario| scenario.name);
    for it in &scenarios {
        out.line(format_args!("{:<26}{}", it.name, it.about.trim()))?;
    }
    out.line("")?;
    for rule in Rule::ALL {
        out.line(format_args!("{rule:<19}{:<16}{}", rule.standing(), rule.about()))?;
    }
    let describe = |it: &&Scenario| json!({ "name": it.name, "about": it.about.trim() });
    out.json(&json!({
        "scenarios": Vec::from_iter(scenarios.iter().map(describe)),
        "rules": Vec::from_iter(Rule::ALL.iter().map(|rule| rule.to_json())),
    }))
}

/// Opens the adapter, runs the case that the filters name exactly, if any, and closes the adapter.
fn run_attached(args: &Args) -> Result<()> {
    child::attach()?;
    let mut parent = Sender::new()?;
    // This fails if the parent ended too early for `attach`.
    parent.send(&Message::Step("adapter -> open".into())).context("the parent has gone")?;
    let ia = match Ia::open(line_name(args.adapter_name())?) {
        Ok(ia) => ia,
        Err(error) => return Ok(parent.send(&Message::CannotOpen(format!("{error:#}")))?),
    };
    parent.send(&Message::Opened(ia.line().library.clone()))?;
    let mut cases = scenarios::cases();
    let named = cases.find(|(it, layout)| args.filters == [it.name, &layout.to_string()]);
    if let Some((scenario, layout)) = named {
        let mut recorder = Recorder::new(ia.clone(), layout, args.patience(), &mut parent);
        if let Err(Stop::Skipped(why)) = (scenario.run)(&mut recorder) {
            parent.send(&Message::Skipped(why.into()))?;
        }
    }
    parent.send(&Message::Step("adapter -> close".into()))?;
    drop(ia);
    Ok(parent.send(&Message::Done)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_an_adapter_name_the_same_line() {
        for text in ["dat:ofa-v2", "DAT : ofa-v2", "dat\tofa-v2", "dat:ofa-v2 ,"] {
            assert_eq!(line_name(text).unwrap(), "ofa-v2", "{text:?}");
        }
        assert_eq!(line_name("dat").unwrap(), "");
        assert_eq!(line_name("dat::x").unwrap(), ":x");
        for text in ["", "shm", "data:ofa-v2", "dat:ofa-v2,dscp=26"] {
            assert!(line_name(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn filters_select_by_name_and_layout() {
        let count = |filters: &[&str]| {
            select(&Vec::from_iter(filters.iter().map(|it| it.to_string()))).map(|it| it.len()).ok()
        };
        assert_eq!(count(&["failure/too-long (split)"]), Some(1));
        assert_eq!(count(&[" Too-Long PAIRED\r\n", "evd/full"]), Some(2));
        assert_eq!(count(&["failure/"]), Some(6));
        assert_eq!(count(&["failure/", "evd/full merged"]), None);
    }
}
