//! The InfiniBand extension: immediate data, atomics, and opening an adapter only to query it.

use crate::{
    abi::*,
    boundary::{Arguments, Out, Subject},
    ep::{Action, Ep},
    failure::{Failure, Result},
    ia::{self, Ia},
    object::Kind,
};

/// Positions of arguments are those of the `dat_ib_*` macros.
pub(crate) fn operate(subject: Subject, operation: u32, mut rest: Arguments<'_>) -> Result {
    match operation {
        IB_RDMA_WRITE_IMMED_OP => {
            let ep = Ep::get(subject.handle())?;
            let (count, segments, cookie) = (rest.next(), rest.input(), rest.next());
            let (target, immediate) = (rest.input().required(5)?, Some(rest.next()));
            ep.post(Action::Write { target, immediate }, count, segments, cookie, rest.next())
        }
        IB_FETCH_AND_ADD_OP => {
            let (ep, addend) = (Ep::get(subject.handle())?, rest.next());
            let (result, cookie, word) = (rest.input(), rest.next(), rest.input().required(5)?);
            ep.post(Action::FetchAdd { word, addend }, 1, result, cookie, rest.next())
        }
        IB_CMP_AND_SWAP_OP => {
            let (ep, expected, new) = (Ep::get(subject.handle())?, rest.next(), rest.next());
            let (result, cookie, word) = (rest.input(), rest.next(), rest.input().required(6)?);
            ep.post(Action::CompareSwap { word, expected, new }, 1, result, cookie, rest.next())
        }
        IB_OPEN_QUERY_OP => {
            let mut handle = rest.output();
            let handle = handle.required(2)?;
            let (ia, opened) = Ia::open(subject.name())?;
            ia::query(opened, Out::NOWHERE, rest.next(), rest.output(), rest.next(), rest.output())
                .inspect_err(|_| _ = ia.close(false))?;
            handle.write(opened);
            Ok(())
        }
        IB_CLOSE_QUERY_OP => Ia::get(subject.handle())?.close(false),
        IB_UD_SEND_OP | IB_UD_CM_FREE_OP | IB_UD_AH_FREE_OP => Err(Failure::UNSUPPORTED),
        _ => Err(Failure::bare(NOT_IMPLEMENTED)),
    }
}
