//! Who drives a lane, and how a thread sleeps without missing anything.
//!
//! Any thread may poll a lane. A thread that is about to sleep takes the lane's one *seat* and
//! watches its descriptors, or stands by until the seat is free. The helper watches a lane that no
//! consumer has driven lately. While anybody is watching, whoever unlocks the lane arms it first.

mod aftermath;
mod feeders;
mod helper;
mod lane;
mod parker;
mod wait;
mod watch;

pub(crate) use self::{
    aftermath::{Aftermath, Deferred},
    feeders::Feeders,
    helper::{Helper, Roster},
    lane::{Grip, LaneCore},
    parker::Parker,
    wait::{Leisure, block},
};
