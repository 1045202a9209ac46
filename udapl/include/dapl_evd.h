/* dapl_evd.h: what dapl's event dispatcher offers beyond uDAPL 2.0.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * The functions are inline calls of dat_extension_op, so a program links with libdat2 alone and still
 * starts on any provider. Ask dapl_evd_version before you use the others. The OpenFabrics provider
 * answers them with DAT_NOT_IMPLEMENTED, but DAT does not say what a provider does with an operation
 * that it does not know.
 *
 * Any function may be called from any thread, and from an upcall. One that fails changes nothing.
 * A null, freed or wrong-kind handle gives DAT_INVALID_HANDLE, and a missing pointer gives
 * DAT_INVALID_PARAMETER. Compare results through DAT_GET_TYPE. But only dapl_evd_version may be given
 * the handle of an adapter that has been closed: in the others, libdat2 crashes on it.
 *
 * Later versions only add: functions, counters, and fields at the end of a structure. A program that
 * was compiled with this header keeps working.
 */
#ifndef DAPL_EVD_H
#define DAPL_EVD_H

#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include <dat2/udat.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Versions ---- */

/* The version that this header describes. */
#define DAPL_EVD_VERSION 1

/* The provider attribute whose value is the provider's version, in decimal. */
#define DAPL_EVD_ATTR_VERSION "DAPL_EVD_VERSION"

/* The operations behind the functions. None has the bit 0x1000 or 0x2000, which libdat2 acts on. */
enum {
    DAPL_EVD_SPLIT_OP = 0x44450001,
    DAPL_EVD_MERGE_OP = 0x44450002,
    DAPL_EVD_DESCRIPTOR_OP = 0x44450003,
    DAPL_EVD_MODIFY_UPCALL_OP = 0x44450004,
    DAPL_COUNTERS_OP = 0x44450005,
    DAPL_COUNTER_OP = 0x44450006,
    DAPL_LAST_ERROR_OP = 0x44450007
};

/* The version of this interface that the provider of `ia` has, or 0 if it has none.
 * It makes only a standard call, so it is safe on every provider. */
static inline int dapl_evd_version(DAT_IA_HANDLE ia) {
#ifdef __cplusplus
    DAT_PROVIDER_ATTR provider = {};
#else
    DAT_PROVIDER_ATTR provider = {0};
#endif
    DAT_EVD_HANDLE async_evd;
    DAT_COUNT i;
    if (dat_ia_query(ia, &async_evd, 0, NULL, DAT_PROVIDER_FIELD_ALL, &provider) != DAT_SUCCESS) return 0;
    for (i = 0; i < provider.num_provider_specific_attr; i++) {
        const DAT_NAMED_ATTR *attribute = &provider.provider_specific_attr[i];
        if (attribute->name && attribute->value && strcmp(attribute->name, DAPL_EVD_ATTR_VERSION) == 0)
            return atoi(attribute->value);
    }
    return 0;
}

/* ---- Split and merge ----
 *
 * Both move streams from one EVD to another of the same adapter, with the events that are queued.
 * They work under traffic, and while threads wait on either EVD. No event is lost or repeated, and
 * each stream stays in order. A connection whose streams meet on one EVD reads in the order that
 * things happened: established, successes, the failure if any, flushes, one final event.
 *
 * Afterwards a query of the endpoint or service point names `into`, which cannot be freed before it.
 * The waiter, CNO, descriptor or upcall of `into` is told of the events that came. A service point
 * keeps its backlog. A stream keeps its completion mode, so one that is unsignalled or solicited bars
 * thresholds above 1 on `into` while it is connected. Software and async events never move. A move
 * from an EVD to itself succeeds, and does nothing.
 *
 * An event that was taken from `from` before the move is not waited for. If its handling must end
 * first, make the move from the thread, or the upcall, that takes from `from`.
 */

/* A set of an endpoint's streams. */
typedef unsigned int DAPL_STREAMS;
#define DAPL_STREAMS_ALL 0x0u /* Whichever streams of the source feed `from`. */
#define DAPL_STREAM_RECEIVES 0x1u
#define DAPL_STREAM_REQUESTS 0x2u /* Sends, RDMA, atomics and RMR binds. */
#define DAPL_STREAM_CONNECTION 0x4u

/* Moves `streams` of `source` from the EVD `from` to `into`.
 *
 * `source` is an endpoint in any state, or a service point, which has one stream and takes only
 * DAPL_STREAMS_ALL. Events from before a dat_ep_reset stay where they are.
 *
 * DAT_INVALID_PARAMETER: a stream does not feed `from`, or `into` was created without its flag. */
static inline DAT_RETURN dapl_evd_split(DAT_EVD_HANDLE from, DAT_HANDLE source, DAPL_STREAMS streams,
                                        DAT_EVD_HANDLE into) {
    return dat_extension_op(from, DAPL_EVD_SPLIT_OP, source, streams, into);
}

/* Moves the streams of all the adapter's endpoints and service points from `from` to `into` in one
 * step, along with the events that freed ones and earlier connections have left. `from` can then be
 * freed, or used again. What another thread adds to `from`, or frees, during the call may stay there.
 *
 * It looks at every object of the adapter. To move one endpoint back, a split is quicker. Split off any
 * endpoint or service point of another adapter first: it would stay on `from`, while the completions of
 * its ended connections moved.
 *
 * DAT_INVALID_PARAMETER: `from` has DAT_EVD_CR_FLAG, DAT_EVD_DTO_FLAG or DAT_EVD_CONNECTION_FLAG, and
 * `into` lacks it.
 * DAT_INVALID_STATE: `from` is an adapter's async EVD. */
static inline DAT_RETURN dapl_evd_merge(DAT_EVD_HANDLE from, DAT_EVD_HANDLE into) {
    return dat_extension_op(from, DAPL_EVD_MERGE_OP, into);
}

/* ---- Descriptors ---- */

/* Stores a file descriptor for poll, select or epoll, which is readable while `evd` has events that
 * would wake a waiter. It needs no arming. It may be readable with nothing to take, so follow it with
 * dat_evd_dequeue, and if the polling is edge-triggered, dequeue until the EVD is empty.
 *
 * Every call gives the same one. It belongs to the EVD: never read or close it, and stop using it
 * before the EVD is freed. It is closed on exec.
 *
 * DAT_INSUFFICIENT_RESOURCES: the process has no descriptors left. */
static inline DAT_RETURN dapl_evd_descriptor(DAT_EVD_HANDLE evd, int *descriptor) {
    return dat_extension_op(evd, DAPL_EVD_DESCRIPTOR_OP, descriptor);
}

/* ---- Upcalls ----
 *
 * An EVD can hand its events to a function, as in kDAPL, starting with those that are queued. The
 * calls run on threads of the library, which take no signal. They never run inside a call that the
 * program makes, and the library holds no lock meanwhile. So an upcall may make any DAT call: it may
 * post, dequeue, wait on another EVD, split, and free anything, its own EVD and adapter included.
 * It must return: no longjmp, exception or pthread_exit.
 *
 * While upcalls are enabled, dat_evd_wait gives DAT_INVALID_STATE, and a wait that is blocked ends so.
 * The EVD is out of its CNO for that time: if it was the last, that CNO's waiters get a null EVD.
 * An event that wakes nobody is handed over at the latest with the next that does.
 *
 * DAPL_UPCALL_TEARDOWN and dat_evd_free return once the EVD's running upcalls have, and dat_ia_close
 * once all of the adapter's have. So do not call them while holding a lock that an upcall takes.
 * Called from any upcall they wait for none, since two upcalls could wait for each other. For the same
 * reason, an upcall that frees a CNO or closes an adapter does not wait for a running proxy agent.
 * dat_ep_free waits for no upcall: one that is running may still have an event of that endpoint.
 */

/* `event` is valid until it returns. `more_events` says whether others were queued behind it. */
typedef void (*DAPL_UPCALL_FUNC)(DAT_PVOID instance_data, const DAT_EVENT *event, DAT_BOOLEAN more_events);

/* One of the four below. The numbers are kDAPL's. */
typedef int DAPL_UPCALL_POLICY;
/* Disables, waits for running calls, and forgets the function. */
#define DAPL_UPCALL_TEARDOWN (-1)
/* Events queue again. It does not wait, so an event that has been taken still gets its call. */
#define DAPL_UPCALL_DISABLE 0
/* One call at a time, in the EVD's order. */
#define DAPL_UPCALL_SINGLE_INSTANCE 1
/* Two or more calls at a time. Events are taken in order, but their calls may overlap and overtake each
 * other, even for one endpoint. To keep each connection's order and still use several threads, split
 * the connections over EVDs that each have DAPL_UPCALL_SINGLE_INSTANCE. */
#define DAPL_UPCALL_MANY 100

/* Sets the policy of `evd`. Unless `function` is null, it also sets that and its `instance_data`.
 * Replacing a function does not wait for its running calls: tear it down before you free its data.
 *
 * DAT_INVALID_PARAMETER: the policy is unknown, or it enables upcalls and there is no function.
 * DAT_INSUFFICIENT_RESOURCES: a thread cannot be started. */
static inline DAT_RETURN dapl_evd_modify_upcall(DAT_EVD_HANDLE evd, DAPL_UPCALL_POLICY policy,
                                                DAPL_UPCALL_FUNC function, DAT_PVOID instance_data) {
    return dat_extension_op(evd, DAPL_EVD_MODIFY_UPCALL_OP, policy, &function, instance_data);
}

/* ---- Counters ----
 *
 * An adapter, an endpoint and an EVD each have counters. Find them by name, since later versions may
 * have more, in another order. An endpoint's are those of its present connection: they are 0 before
 * it connects or accepts, and after dat_ep_reset.
 */

/* The value is a level, such as a depth or its peak. The others count how often a thing has happened. */
#define DAPL_COUNTER_GAUGE 0x1u

typedef struct dapl_counter_entry {
    DAT_UINT64 value;
    DAT_UINT32 flags;
    char name[52]; /* Such as "bytes_sent". It ends in a zero. */
} DAPL_COUNTER;

/* Stores the first `room` counters of `handle`, from one snapshot, and in `total` how many it has.
 * With no room, `counters` may be null. */
static inline DAT_RETURN dapl_counters(DAT_HANDLE handle, DAT_COUNT room, DAPL_COUNTER *counters,
                                       DAT_COUNT *total) {
    /* The size lets the structure grow: a provider zeroes the fields that it does not know. */
    return dat_extension_op(handle, DAPL_COUNTERS_OP, room, counters, total, sizeof *counters);
}

/* Stores the value of one counter.
 *
 * DAT_INVALID_PARAMETER: `handle` has none of that name. */
static inline DAT_RETURN dapl_counter(DAT_HANDLE handle, const char *name, DAT_UINT64 *value) {
    return dat_extension_op(handle, DAPL_COUNTER_OP, name, value);
}

/* ---- Errors in words ----
 *
 * Each thread has a last error, as it has an errno. It is set by a call that the provider refuses, and
 * by taking the final event of a connection that failed, which an upcall's thread does for it. Success
 * leaves it alone, as do DAT_QUEUE_EMPTY, DAT_TIMEOUT_EXPIRED and what libdat2 refuses by itself.
 *
 * After dat_ia_open has failed there is no handle to ask through. The provider then says why on
 * standard error, unless DAPL_LOG is 0 in the environment.
 */

/* The calling thread's last error. `handle` only says which provider to ask: any of its will do.
 *
 * The text is one line of UTF-8 for people, and its wording may change. It is never null, and is empty
 * if there is nothing to tell. It stays valid until the thread asks again, or ends. */
static inline const char *dapl_last_error(DAT_HANDLE handle) {
    const char *text = "";
    (void)dat_extension_op(handle, DAPL_LAST_ERROR_OP, &text);
    return text;
}

#ifdef __cplusplus
}
#endif

#endif
