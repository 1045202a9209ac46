//! Posts of one direction, from when they are accepted until their completions are delivered.

use std::collections::VecDeque;

use crate::provider::{Ticket, Verdict, Work};

/// Front to back: posts that the provider has taken, then posts that it has not.
#[derive(Default)]
pub(super) struct WorkQueue {
    works: VecDeque<Work>,
    /// The ticket of the front.
    first: u32,
    taken: usize,
    /// How many have no verdict.
    unfinished: usize,
}

impl WorkQueue {
    #[inline]
    pub(super) fn push(&mut self, work: Work) {
        self.works.push_back(work);
        self.unfinished += 1;
    }

    #[inline]
    pub(super) fn peek(&self) -> Option<&Work> {
        self.works.get(self.taken)
    }

    #[inline]
    pub(super) fn take(&mut self) -> Option<(Ticket, &Work)> {
        let work = self.works.get(self.taken)?;
        let ticket = Ticket(self.first.wrapping_add(self.taken as u32));
        self.taken += 1;
        Some((ticket, work))
    }

    #[inline]
    fn index(&self, ticket: Ticket) -> usize {
        ticket.0.wrapping_sub(self.first) as usize
    }

    /// Work that is taken and has no verdict.
    #[inline]
    pub(super) fn get(&self, ticket: Ticket) -> Option<&Work> {
        let index = self.index(ticket);
        self.works.get(index).filter(|work| index < self.taken && work.verdict.is_none())
    }

    /// Gives a verdict to work that [`get`](Self::get) returns.
    #[inline]
    pub(super) fn complete(&mut self, ticket: Ticket, verdict: Verdict) {
        let index = self.index(ticket);
        self.works[index].verdict = Some(verdict);
        self.unfinished -= 1;
    }

    #[inline]
    pub(super) fn unfinished(&self) -> usize {
        self.unfinished
    }

    #[inline]
    pub(super) fn front_verdict(&self) -> Option<Verdict> {
        self.works.front()?.verdict
    }

    /// Removes the front, which has a verdict.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<Work> {
        let work = self.works.pop_front()?;
        self.first = self.first.wrapping_add(1);
        self.taken -= 1;
        Some(work)
    }

    /// Gives every post its last verdict: the successes at the front stay, `failure` stays if it
    /// comes straight after them, and all the rest are flushed.
    pub(super) fn conclude(&mut self, failure: Option<Ticket>) {
        let succeeded = |work: &&Work| work.verdict.is_some_and(is_success);
        let successes = self.works.iter().take_while(succeeded).count();
        let fails_next = failure.is_some_and(|ticket| self.index(ticket) == successes);
        let flushed = self.works.iter_mut().skip(successes + usize::from(fails_next));
        flushed.for_each(|work| work.verdict = Some(Verdict::Flushed));
        (self.taken, self.unfinished) = (self.works.len(), 0);
    }
}

#[inline]
pub(super) fn is_success(verdict: Verdict) -> bool {
    !matches!(verdict, Verdict::Failed(..) | Verdict::Flushed)
}
