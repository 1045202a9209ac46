//! Arguments that several subcommands take, parsed as people type them.

use anyhow::{Context, Result};
use dapl::Adapter;

/// `--adapter`, for `#[command(flatten)]`.
#[derive(Clone, clap::Args)]
pub(crate) struct AdapterArg {
    /// The adapter: tcp:ADDRESS, shm, verbs:NAME or sim
    #[arg(short, long = "adapter", value_name = "SPEC", default_value = "tcp:127.0.0.1")]
    pub(crate) spec: String,
}

impl AdapterArg {
    /// Opens it with the default options.
    pub(crate) fn open(&self) -> Result<Adapter> {
        dapl::open(&self.spec).with_context(|| format!("cannot open {}", self.spec.trim()))
    }
}
