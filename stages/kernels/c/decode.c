/* Decodes pictures, and calls a kernel on each, with no Python in between.
 *
 * It links to nothing. Python passes the addresses of the functions of the FFmpeg that PyAV has
 * loaded, and has checked that its version is one whose AVFrame is as this file says. */
#include "kernels.h"

/* Byte offsets in an AVFrame of libavutil 60 and 61, with 64-bit pointers. */
enum { DATA = 0, LINESIZE = 64, WIDTH = 104, HEIGHT = 108, FORMAT = 116, ASPECT = 124, PTS = 136 };
enum { FLAGS = 276, RANGE = 280, PRIMARIES = 284, TRANSFER = 288, MATRIX = 292, ERRORS = 320 };
enum { IS_CORRUPT = 1, IS_INTERLACED = 8, DISPLAY_MATRIX = 6 };
enum { END_OF_FILE = -541478725, INVALID_DATA = -1094995529 };

/* The fields that make a picture's kind. They are all of type int. */
enum { KIND_FIELDS = 12 };
static const int KIND[KIND_FIELDS] = {
    WIDTH,  HEIGHT,     FORMAT, LINESIZE,  LINESIZE + 4, LINESIZE + 8,
    ASPECT, ASPECT + 4, RANGE,  PRIMARIES, TRANSFER,     MATRIX,
};

#define FIELD(type, object, offset) (*(type *)((char *)(object) + (offset)))

typedef struct {
    int (*send_packet)(void *context, const void *packet);
    int (*receive_frame)(void *context, void *frame);
    void *(*frame_alloc)(void);
    void (*frame_free)(void **frame);
    void *(*frame_get_side_data)(const void *frame, int type);
    int64_t try_again, no_memory; /* FFmpeg's codes for these depend on the system. */
    int64_t pointer_offset;       /* where an object of PyAV's has its pointer to FFmpeg's */
} ffmpeg;

typedef struct {
    /* The results: packets that were decoded, pictures that the kernel took, pictures that were
     * put aside, and the error of the next packet. */
    int64_t sent, taken, aside_count, error;
    int64_t context, packets, packet_count; /* PyAV's objects */
    int64_t kind, stamps, most;             /* what the pictures must be, and each one's pts */
    int64_t aside, aside_room;              /* for AVFrames, which the caller must free */
    /* Each picture has `width` numbers of the table, which make `jobs` structures of the kernel's.
     * The addresses of its planes go at `places` among those. */
    int64_t kernel, table, width, jobs, planes, places[3];
} job;

static int is_ordinary(const ffmpeg *av, const void *frame) {
    return !(FIELD(int, frame, FLAGS) & (IS_CORRUPT | IS_INTERLACED)) &&
           !FIELD(int, frame, ERRORS) && !av->frame_get_side_data(frame, DISPLAY_MATRIX);
}

/* Writes the kind of an AVFrame. Returns 0 if Python has to look at each such picture. */
SK_EXPORT int sk_picture_kind(const ffmpeg *av, const void *frame, int64_t *kind) {
    for (int n = 0; n < KIND_FIELDS; n++) kind[n] = FIELD(int, frame, KIND[n]);
    return is_ordinary(av, frame);
}

/* Gives the picture to the kernel, if it is the one that is expected next. */
static int take(const ffmpeg *av, job *j, const void *frame) {
    int64_t kind[KIND_FIELDS];
    if (j->aside_count || j->taken == j->most || !sk_picture_kind(av, frame, kind)) return 0;
    if (FIELD(int64_t, frame, PTS) != SK_POINTER(int64_t, j->stamps)[j->taken]) return 0;
    for (int n = 0; n < KIND_FIELDS; n++)
        if (kind[n] != SK_POINTER(int64_t, j->kind)[n]) return 0;
    int64_t *fields = SK_POINTER(int64_t, j->table) + j->taken * j->width;
    for (int n = 0; n < j->planes; n++) fields[j->places[n]] = FIELD(int64_t, frame, DATA + 8 * n);
    if (((int (*)(const void *, int64_t))(intptr_t)j->kernel)(fields, j->jobs)) return 0;
    j->taken++;
    return 1;
}

/* Receives all the pictures that are ready. Returns 0, or an error. */
static int receive_all(const ffmpeg *av, job *j, void *context) {
    void **aside = SK_POINTER(void *, j->aside);
    for (int received = 0;; received++) {
        void *frame = j->aside_count < j->aside_room ? av->frame_alloc() : NULL;
        if (!frame) return (int)av->no_memory;
        int status = av->receive_frame(context, frame);
        if (status >= 0 && !take(av, j, frame)) {
            aside[j->aside_count++] = frame;
            continue;
        }
        av->frame_free(&frame);
        /* PyAV also passes over bad data that comes after a picture. */
        if (status == av->try_again || status == END_OF_FILE) return 0;
        if (status < 0) return status == INVALID_DATA && received ? 0 : status;
    }
}

/* Stops after the packet that gives the last picture for the kernel, or one that is put aside.
 * As in PyAV, a packet that fails gives no picture. */
SK_EXPORT void sk_decode(const ffmpeg *av, job *j) {
    void *context = FIELD(void *, (intptr_t)j->context, av->pointer_offset);
    for (; j->sent < j->packet_count && j->taken < j->most && !j->aside_count; j->sent++) {
        intptr_t packet = SK_POINTER(int64_t, j->packets)[j->sent];
        int64_t taken_before = j->taken;
        j->error = av->send_packet(context, FIELD(void *, packet, av->pointer_offset));
        if (j->error >= 0) j->error = receive_all(av, j, context);
        if (j->error < 0) {
            j->taken = taken_before;
            while (j->aside_count) av->frame_free(SK_POINTER(void *, j->aside) + --j->aside_count);
            return;
        }
    }
}
