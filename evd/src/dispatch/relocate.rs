//! Split and merge: moving streams, with their queued events, from one queue to another.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{
    Stream,
    entry::Entry,
    queue::{Head, OWN_STREAM, Queue, Tail},
};
use crate::{
    Error, Result,
    progress::{Aftermath, LaneCore},
};

/// A queue with both of its locks held, so that nothing else sees a move half done.
struct Locked<'a> {
    queue: &'a Arc<Queue>,
    tail: Tail<'a>,
    head: Head<'a>,
}

impl<'a> Locked<'a> {
    fn new(queue: &'a Arc<Queue>) -> Self {
        let (tail, head) = queue.lock();
        Self { queue, tail, head }
    }

    /// Where the queue keeps each of `streams`.
    fn find(&self, streams: &[Stream]) -> Result<Vec<u32>> {
        let mut indices = Vec::with_capacity(streams.len());
        for Stream(source) in streams {
            let route = source.route.lock();
            let attached = self.head.streams.get(route.index as usize);
            if attached.is_some_and(|attached| Arc::ptr_eq(&attached.source, source)) {
                indices.push(route.index);
            } else if !route.ended {
                return Err(Error::NotRouted);
            }
        }
        Ok(indices)
    }

    fn drain(&mut self) -> Vec<(u64, Entry)> {
        std::iter::from_fn(|| self.head.pop()).collect()
    }

    fn refill(&mut self, entries: Vec<(u64, Entry)>) {
        self.tail.reserve(&mut self.head, entries.len());
        entries.into_iter().for_each(|(stamp, entry)| self.tail.push(stamp, || entry));
        self.tail.note_high_water();
    }
}

/// Moves `streams`, or every stream if `None`, from one queue to another.
pub(super) fn relocate(
    from: &Arc<Queue>,
    to: &Arc<Queue>,
    streams: Option<&[Stream]>,
) -> Result<()> {
    if Arc::ptr_eq(from, to) {
        return streams.map_or(Ok(()), |streams| Locked::new(from).find(streams).map(drop));
    }
    let mut after = Aftermath::default();
    // Declared before the locks, so that no lane can be freed under them.
    let mut lanes = Vec::new();
    let (mut from, mut to) = if from.rank < to.rank {
        (Locked::new(from), Locked::new(to))
    } else {
        let to = Locked::new(to);
        (Locked::new(from), to)
    };
    if to.tail.closed {
        return Err(Error::Closed);
    }
    let chosen = match streams {
        Some(streams) => from.find(streams)?,
        None => from.head.streams.iter().map(|(index, _)| index as u32).collect(),
    };

    // Before any route leads there, or an upcall could overtake the events that are moving.
    to.queue.gate.note_backlog();
    to.tail.clock = to.tail.clock.max(from.tail.clock);
    let moved: HashMap<u32, u32> = chosen
        .into_iter()
        .filter_map(|old| Some((old, move_stream(&mut from, &mut to, old, &mut lanes)?)))
        .collect();
    from.head.ended.retain(|(_, index)| !moved.contains_key(index));
    let any_loud = move_events(&mut from, &mut to, &moved);

    from.head.room.wake_all();
    if any_loud {
        to.queue.announce(&mut to.tail, &mut after);
    }
    let target = to.queue;
    let handled = Some(to.queue).filter(|queue| queue.gate.is_open());
    drop((from, to));
    after.run();
    // A stream that has ended feeds nothing, so announcing did not reach its lane.
    handled.inspect(|queue| lanes.iter().for_each(|lane| lane.request_backlog(queue)));
    target.run_backlog();
    Ok(())
}

/// Routes a stream to `to` and returns its index there; `None` if it has moved already.
fn move_stream(
    from: &mut Locked<'_>,
    to: &mut Locked<'_>,
    index: u32,
    lanes: &mut Vec<Arc<LaneCore>>,
) -> Option<u32> {
    let attached = from.head.streams.try_remove(index as usize)?;
    from.tail.own_stream_moved |= index == OWN_STREAM;
    let (source, ended) = (attached.source.clone(), attached.ended);
    let index = to.head.streams.insert(attached) as u32;
    let lane = source.traits.lane.upgrade();
    if ended {
        to.head.ended.push_back((to.tail.clock, index));
    } else {
        to.queue.begin_feed(&mut to.head, &source, lane.as_ref());
        from.queue.end_feed(&mut from.head, &source, lane.as_ref());
    }
    lanes.extend(lane);
    let mut route = source.route.lock();
    (route.queue, route.index, route.version) = (to.queue.clone(), index, route.version + 1);
    source.version.store(route.version, Relaxed);
    Some(index)
}

/// Moves the events of the `moved` streams, and returns whether any of them notifies.
fn move_events(from: &mut Locked<'_>, to: &mut Locked<'_>, moved: &HashMap<u32, u32>) -> bool {
    let (mut leaving, staying): (Vec<_>, _) =
        from.drain().into_iter().partition(|(_, entry)| moved.contains_key(&entry.stream));
    from.refill(staying);
    leaving.iter_mut().for_each(|(_, entry)| entry.stream = moved[&entry.stream]);
    let any_loud = leaving.iter().any(|(_, entry)| !entry.quiet);
    if !leaving.is_empty() {
        // Both lists are in stamp order already, and a stable sort merges such runs in one pass.
        let mut merged = to.drain();
        merged.append(&mut leaving);
        merged.sort_by_key(|&(stamp, _)| stamp);
        to.refill(merged);
    }
    any_loud
}
