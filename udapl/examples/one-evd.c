/* A client and a server in one loop: requests, connection events, completions, async errors and
 * the program's own events all come from one EVD, in order.
 *
 *   cc -o one-evd one-evd.c -ldat2 && ./one-evd dapl-shm
 */
#include <dat2/udat.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) check(call, #call)

static void check(DAT_RETURN status, const char *call) {
    const char *type = "", *subtype = "";
    if (status == DAT_SUCCESS) return;
    dat_strerror(status, &type, &subtype);
    fprintf(stderr, "%s: %s %s\n", call, type, subtype);
    exit(1);
}

static struct { char out[8], in[8]; } memory = {"hello", ""};

int main(int argc, char **argv) {
    if (argc != 2) return fprintf(stderr, "usage: one-evd ADAPTER\n"), 2;

    /* Opened like this, the adapter makes no async EVD, and uses the first of ours that fits. */
    DAT_IA_HANDLE ia;
    DAT_EVD_HANDLE evd = DAT_EVD_ASYNC_EXISTS;
    CHECK(dat_ia_open(argv[1], 0, &evd, &ia));
    CHECK(dat_evd_create(ia, 16, NULL, DAT_EVD_DEFAULT_FLAG | DAT_EVD_SOFTWARE_FLAG, &evd));

    DAT_PZ_HANDLE pz;
    DAT_LMR_HANDLE lmr;
    DAT_LMR_CONTEXT key;
    CHECK(dat_pz_create(ia, &pz));
    CHECK(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = &memory},
                         sizeof memory, pz, DAT_MEM_PRIV_LOCAL_READ_FLAG | DAT_MEM_PRIV_LOCAL_WRITE_FLAG,
                         DAT_VA_TYPE_VA, &lmr, &key, NULL, NULL, NULL));
    DAT_LMR_TRIPLET out = {(uintptr_t)memory.out, sizeof memory.out, key};
    DAT_LMR_TRIPLET in = {(uintptr_t)memory.in, sizeof memory.in, key};
    DAT_DTO_COOKIE cookie = {0};

    DAT_IA_ATTR adapter;
    DAT_CONN_QUAL qualifier;
    DAT_PSP_HANDLE psp;
    DAT_EP_HANDLE client, server;
    CHECK(dat_ia_query(ia, NULL, DAT_IA_FIELD_ALL, &adapter, 0, NULL));
    CHECK(dat_psp_create_any(ia, &qualifier, evd, DAT_PSP_CONSUMER_FLAG, &psp));
    CHECK(dat_ep_create(ia, pz, evd, evd, evd, NULL, &client));
    CHECK(dat_ep_connect(client, adapter.ia_address_ptr, qualifier, 10000000, 0, NULL,
                         DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));

    for (int open = 2;;) {
        DAT_EVENT event;
        DAT_COUNT more;
        CHECK(dat_evd_wait(evd, DAT_TIMEOUT_INFINITE, 1, &event, &more));
        DAT_EVENT_DATA *data = &event.event_data;

        switch (event.event_number) {
        case DAT_CONNECTION_REQUEST_EVENT:
            CHECK(dat_ep_create(ia, pz, evd, evd, evd, NULL, &server));
            CHECK(dat_ep_post_recv(server, 1, &in, cookie, DAT_COMPLETION_DEFAULT_FLAG));
            CHECK(dat_cr_accept(data->cr_arrival_event_data.cr_handle, server, 0, NULL));
            break;
        case DAT_CONNECTION_EVENT_ESTABLISHED:
            puts("established");
            if (data->connect_event_data.ep_handle == client)
                CHECK(dat_ep_post_send(client, 1, &out, cookie, DAT_COMPLETION_SUPPRESS_FLAG));
            break;
        case DAT_DTO_COMPLETION_EVENT:
            if (data->dto_completion_event_data.status != DAT_DTO_SUCCESS) break;
            printf("received \"%s\"\n", memory.in);
            CHECK(dat_ep_disconnect(server, DAT_CLOSE_GRACEFUL_FLAG));
            break;
        case DAT_CONNECTION_EVENT_DISCONNECTED:
            /* Nothing of this endpoint follows, so its state can go at once. */
            puts("disconnected");
            CHECK(dat_ep_free(data->connect_event_data.ep_handle));
            if (--open == 0) CHECK(dat_evd_post_se(evd, &(DAT_EVENT){.event_number = DAT_SOFTWARE_EVENT}));
            break;
        case DAT_SOFTWARE_EVENT:
            CHECK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
            puts("done");
            return 0;
        default:
            fprintf(stderr, "event %#x: the connection or the adapter failed\n", event.event_number);
            return 1;
        }
    }
}
