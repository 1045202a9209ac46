/* A DAT library for tests/dat.rs. It does on demand what a real one does rarely:
 *
 *   - Freeing a zone raises an async error. It triggers the async EVD's CNO, and can be dequeued only once a
 *     thread has waited on that, or once the EVD has been given another CNO.
 *   - A signal interrupts every dat_evd_wait.
 *
 * A connect or a send succeeds at once, with no peer, and a disconnect never ends.
 */
#include <assert.h>
#include <netinet/in.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

#include <dat2/udat.h>

#include <dat2/dat_registry.h>

#define LENGTH 8
#define REFUSE(type) (DAT_CLASS_ERROR | DAT_##type)

/* libdat2 finds the table through the first word of a handle. Objects are never freed. */
typedef struct Object {
    DAT_PROVIDER *table;
    sem_t triggers;                           /* Of a CNO. */
    struct Object *cno;                       /* Of an EVD, as are the next three. */
    DAT_EVENT events[LENGTH];
    int queued, taken;
    struct Object *request_evd, *connect_evd; /* Of an endpoint. */
} Object;

static DAT_PROVIDER table;
static DAT_PROVIDER_INFO registered;
static struct sockaddr_in address = {.sin_family = AF_INET};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Object *async_evd;
static int raised_errors, shown_errors;

static DAT_RETURN create(DAT_HANDLE *handle, Object fields) {
    Object *object = *handle = malloc(sizeof fields);
    *object = fields;
    object->table = &table;
    sem_init(&object->triggers, 0, 0);
    return DAT_SUCCESS;
}

static DAT_RETURN push(Object *evd, DAT_EVENT event) {
    pthread_mutex_lock(&lock);
    assert(evd->queued < LENGTH);
    evd->events[evd->queued++] = event;
    if (evd->cno) sem_post(&evd->cno->triggers);
    pthread_mutex_unlock(&lock);
    return DAT_SUCCESS;
}

static DAT_RETURN ia_open(const DAT_NAME_PTR name, DAT_COUNT length, DAT_EVD_HANDLE *evd, DAT_IA_HANDLE *ia) {
    create(evd, (Object){0});
    async_evd = *evd;
    for (int i = 0; i < LENGTH; i++) async_evd->events[i].event_number = DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR;
    return create(ia, (Object){0});
}

static DAT_RETURN ia_query(DAT_IA_HANDLE ia, DAT_EVD_HANDLE *evd, DAT_IA_ATTR_MASK mask, DAT_IA_ATTR *attributes,
                           DAT_PROVIDER_ATTR_MASK provider_mask, DAT_PROVIDER_ATTR *provider) {
    if (attributes) *attributes = (DAT_IA_ATTR){
        .ia_address_ptr = (DAT_IA_ADDRESS_PTR)&address, .max_message_size = 4096, .max_evd_qlen = 4096,
        .max_dto_per_ep = 1024, .max_iov_segments_per_dto = 4,
    };
    if (provider) memset(provider, 0, sizeof *provider);
    return DAT_SUCCESS;
}

static DAT_RETURN pz_create(DAT_IA_HANDLE ia, DAT_PZ_HANDLE *pz) { return create(pz, (Object){0}); }

static DAT_RETURN pz_free(DAT_PZ_HANDLE pz) {
    pthread_mutex_lock(&lock);
    raised_errors++;
    if (async_evd->cno) sem_post(&async_evd->cno->triggers);
    pthread_mutex_unlock(&lock);
    return DAT_SUCCESS;
}

static DAT_RETURN cno_create(DAT_IA_HANDLE ia, DAT_OS_WAIT_PROXY_AGENT agent, DAT_CNO_HANDLE *cno) {
    return create(cno, (Object){0});
}

static DAT_RETURN cno_wait(DAT_CNO_HANDLE cno, DAT_TIMEOUT timeout, DAT_EVD_HANDLE *evd) {
    sem_wait(&((Object *)cno)->triggers);
    pthread_mutex_lock(&lock);
    if (async_evd->cno == cno) shown_errors = raised_errors;
    pthread_mutex_unlock(&lock);
    return DAT_SUCCESS;
}

static DAT_RETURN cno_free(DAT_CNO_HANDLE cno) {
    pthread_mutex_lock(&lock);
    assert(async_evd->cno != cno);
    pthread_mutex_unlock(&lock);
    return DAT_SUCCESS;
}

static DAT_RETURN evd_create(DAT_IA_HANDLE ia, DAT_COUNT length, DAT_CNO_HANDLE cno, DAT_EVD_FLAGS flags,
                             DAT_EVD_HANDLE *evd) {
    return create(evd, (Object){.cno = cno});
}

static DAT_RETURN evd_modify_cno(DAT_EVD_HANDLE evd, DAT_CNO_HANDLE cno) {
    pthread_mutex_lock(&lock);
    ((Object *)evd)->cno = cno;
    shown_errors = raised_errors;
    pthread_mutex_unlock(&lock);
    return DAT_SUCCESS;
}

static DAT_RETURN evd_post_se(DAT_EVD_HANDLE evd, const DAT_EVENT *event) { return push(evd, *event); }

static DAT_RETURN evd_dequeue(DAT_EVD_HANDLE handle, DAT_EVENT *event) {
    Object *evd = handle;
    pthread_mutex_lock(&lock);
    int is_empty = evd->taken == (evd == async_evd ? shown_errors : evd->queued);
    if (!is_empty) *event = evd->events[evd->taken++];
    pthread_mutex_unlock(&lock);
    return is_empty ? REFUSE(QUEUE_EMPTY) : DAT_SUCCESS;
}

static DAT_RETURN evd_wait(DAT_EVD_HANDLE evd, DAT_TIMEOUT timeout, DAT_COUNT threshold, DAT_EVENT *event,
                           DAT_COUNT *more) {
    return REFUSE(INTERRUPTED_CALL);
}

static DAT_RETURN lmr_create(DAT_IA_HANDLE ia, DAT_MEM_TYPE type, DAT_REGION_DESCRIPTION region, DAT_VLEN length,
                             DAT_PZ_HANDLE pz, DAT_MEM_PRIV_FLAGS rights, DAT_VA_TYPE addressing, DAT_LMR_HANDLE *lmr,
                             DAT_LMR_CONTEXT *local_key, DAT_RMR_CONTEXT *remote_key, DAT_VLEN *size, DAT_VADDR *start) {
    return create(lmr, (Object){0});
}

static DAT_RETURN ep_create(DAT_IA_HANDLE ia, DAT_PZ_HANDLE pz, DAT_EVD_HANDLE receives, DAT_EVD_HANDLE requests,
                            DAT_EVD_HANDLE connection, const DAT_EP_ATTR *attributes, DAT_EP_HANDLE *ep) {
    return create(ep, (Object){.request_evd = requests, .connect_evd = connection});
}

static DAT_RETURN ep_connect(DAT_EP_HANDLE ep, DAT_IA_ADDRESS_PTR peer, DAT_CONN_QUAL qualifier, DAT_TIMEOUT timeout,
                             DAT_COUNT size, const DAT_PVOID data, DAT_QOS qos, DAT_CONNECT_FLAGS flags) {
    return push(((Object *)ep)->connect_evd, (DAT_EVENT){.event_number = DAT_CONNECTION_EVENT_ESTABLISHED});
}

static DAT_RETURN ep_query(DAT_EP_HANDLE ep, DAT_EP_PARAM_MASK mask, DAT_EP_PARAM *parameters) {
    return REFUSE(NOT_IMPLEMENTED);
}

static DAT_RETURN ep_post_send(DAT_EP_HANDLE ep, DAT_COUNT count, DAT_LMR_TRIPLET *segments, DAT_DTO_COOKIE cookie,
                               DAT_COMPLETION_FLAGS flags) {
    DAT_EVENT done = {.event_number = DAT_DTO_COMPLETION_EVENT};
    done.event_data.dto_completion_event_data.user_cookie = cookie;
    return push(((Object *)ep)->request_evd, done);
}

static DAT_RETURN do_not_close(DAT_HANDLE handle, DAT_CLOSE_FLAGS flags) { return DAT_SUCCESS; }
static DAT_RETURN do_not_free(DAT_HANDLE handle) { return DAT_SUCCESS; }

void dat_provider_init(const DAT_PROVIDER_INFO *info, const char *field) {
    registered = *info;
    table = (DAT_PROVIDER){
        .device_name = registered.ia_name, .ia_open_func = ia_open, .ia_query_func = ia_query,
        .ia_close_func = do_not_close, .pz_create_func = pz_create, .pz_free_func = pz_free,
        .cno_create_func = cno_create, .cno_wait_func = cno_wait, .cno_free_func = cno_free,
        .evd_create_func = evd_create, .evd_modify_cno_func = evd_modify_cno, .evd_post_se_func = evd_post_se,
        .evd_dequeue_func = evd_dequeue, .evd_wait_func = evd_wait, .evd_free_func = do_not_free,
        .lmr_create_func = lmr_create, .lmr_free_func = do_not_free, .ep_create_func = ep_create,
        .ep_connect_func = ep_connect, .ep_query_func = ep_query, .ep_post_send_func = ep_post_send,
        .ep_disconnect_func = do_not_close, .ep_free_func = do_not_free,
    };
    dat_registry_add_provider(&table, &registered);
}

void dat_provider_fini(const DAT_PROVIDER_INFO *info) { dat_registry_remove_provider(&table, &registered); }
