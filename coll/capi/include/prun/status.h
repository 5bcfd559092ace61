/* How the functions of libprun_comm report failure. */
#ifndef PRUN_STATUS_H
#define PRUN_STATUS_H

#ifdef __cplusplus
extern "C" {
#endif

/* Functions that return a status give 0, or one of these. Later versions may add more. */
enum {
    PRUN_ERR_OTHER = -1,
    PRUN_ERR_ARGUMENT = -2,  /* The call was refused, and nothing has changed. */
    PRUN_ERR_SETTING = -3,   /* A setting is malformed, or differs between ranks. */
    PRUN_ERR_PEER_LOST = -4, /* A rank died, left or cannot be reached. */
    PRUN_ERR_MISMATCH = -5,  /* Ranks disagree about a collective. */
    PRUN_ERR_TIMEOUT = -6,
    PRUN_ERR_DEVICE = -7,    /* The GPU driver refused a copy. */
    PRUN_ERR_TRUNCATED = -8, /* A message was longer than its buffer. */
    PRUN_ERR_CANCELLED = -9,
    PRUN_ERR_REFUSED = -10   /* A one-sided access was outside its region. */
};

/* Describes this thread's latest failure. The text lasts until its next one. */
const char *prun_last_error(void);

#ifdef __cplusplus
}
#endif
#endif
