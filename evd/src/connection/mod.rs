//! One endpoint's state inside its lane.

mod record;
mod sequencer;
#[cfg(all(test, not(loom)))]
mod sequencer_tests;
mod work_queue;

pub(crate) use self::{
    record::{Delivery, Outbox, Record, Signalling},
    sequencer::{Role, Sequencer, Side},
};
