/* The loops of the delta codec, and a copy that passes the cache by. kernels.py loads them.
 *
 * The comment on Item.delta_digest in tensor_service.proto specifies a frame. numpy_codec.py is the
 * model of this file, and both give the same bits. Nothing here allocates or keeps any state but
 * the choice of instructions. A frame comes from the network, so every read of one is checked.
 */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "frames are little-endian"
#endif

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))

enum {
    HEAD_BYTES = 14,
    LINE = 64,
    CHUNK_BYTES = 1024, /* Worked on at a time. At most 64 lines. */
    AHEAD_BYTES = 4096, /* How far ahead memory is asked for. */
    FEW = 56,           /* The bits that one load or store of eight bytes always reaches. */
    MALFORMED = -1,
    TOO_LARGE = -2,
};

/* A window's changes: for each, the element's position and the zigzag code of new minus old. */
typedef struct {
    uint32_t *positions;
    uint64_t *steps;
    size_t count;
} Changes;

/* ---- What differs between sets of vector instructions ---- */

/* Returns a mask whose bit i is set if byte i of two lines differs. */
typedef uint64_t Compare(const uint8_t *a, const uint8_t *b);
/* Copies a line to a target that is aligned to one, without reading the target first. */
typedef void Stream(uint8_t *target, const uint8_t *source);

INLINE uint64_t load(const uint8_t *at, size_t width) {
    uint64_t value = 0;
    memcpy(&value, at, width);
    return value;
}

INLINE uint64_t compare_plain(const uint8_t *a, const uint8_t *b) {
    const uint64_t lows = 0x7F7F7F7F7F7F7F7F, gathering = 0x0002040810204081;
    uint64_t mask = 0;
    for (int at = 0; at < LINE; at += 8) {
        uint64_t bits = load(a + at, 8) ^ load(b + at, 8);
        uint64_t tops = (((bits & lows) + lows) | bits) & ~lows; /* Of the bytes that are not 0. */
        mask |= tops * gathering >> 56 << at;
    }
    return mask;
}

INLINE void stream_plain(uint8_t *target, const uint8_t *source) { memcpy(target, source, LINE); }

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2,bmi,bmi2,lzcnt")))
#define AVX512 __attribute__((target("avx512f,avx512bw,bmi,bmi2,lzcnt")))

AVX2 INLINE uint64_t compare_avx2(const uint8_t *a, const uint8_t *b) {
    const __m256i *x = (const __m256i *)a, *y = (const __m256i *)b;
    __m256i low = _mm256_cmpeq_epi8(_mm256_loadu_si256(x), _mm256_loadu_si256(y));
    __m256i high = _mm256_cmpeq_epi8(_mm256_loadu_si256(x + 1), _mm256_loadu_si256(y + 1));
    return ~((uint32_t)_mm256_movemask_epi8(low) |
             (uint64_t)(uint32_t)_mm256_movemask_epi8(high) << 32);
}

AVX2 INLINE void stream_avx2(uint8_t *target, const uint8_t *source) {
    for (int n = 0; n < 2; n++)
        _mm256_stream_si256((__m256i *)target + n, _mm256_loadu_si256((const __m256i *)source + n));
}

AVX512 INLINE uint64_t compare_avx512(const uint8_t *a, const uint8_t *b) {
    return _mm512_cmpneq_epi8_mask(_mm512_loadu_si512(a), _mm512_loadu_si512(b));
}
#elif defined(__aarch64__)
INLINE uint64_t compare_neon(const uint8_t *a, const uint8_t *b) {
    const uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t bits[4];
    for (int n = 0; n < 4; n++)
        bits[n] = vbicq_u8(weights, vceqq_u8(vld1q_u8(a + 16 * n), vld1q_u8(b + 16 * n)));
    uint8x16_t sums = vpaddq_u8(vpaddq_u8(bits[0], bits[1]), vpaddq_u8(bits[2], bits[3]));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}
#endif

/* ---- Copies ---- */

INLINE void prefetch(const uint8_t *at) {
    __builtin_prefetch((const void *)((uintptr_t)at + AHEAD_BYTES));
}

INLINE void stream_bytes(Stream *stream, uint8_t *target, const uint8_t *source, size_t nbytes) {
    size_t at = -(uintptr_t)target % LINE;
    at = at < nbytes ? at : nbytes;
    memcpy(target, source, at);
    for (; nbytes - at >= LINE; at += LINE)
        stream(target + at, source + at);
    memcpy(target + at, source + at, nbytes - at);
}

/* Makes streamed bytes visible to other threads. */
INLINE void fence(void) {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

INLINE void copy(Stream *stream, const uintptr_t *copies, size_t count) {
    for (; count--; copies += 3)
        stream_bytes(stream, (uint8_t *)copies[0], (const uint8_t *)copies[1], copies[2]);
    fence();
}

/* ---- Finding the changes ---- */

INLINE void note(Changes *found, const uint8_t *old, const uint8_t *new, size_t at, size_t width) {
    int spare = 64 - 8 * (int)width;
    uint64_t step = (load(new + at, width) - load(old + at, width)) << spare;
    found->positions[found->count] = (uint32_t)(at / width);
    found->steps[found->count++] = (step << 1 ^ -(step >> 63)) >> spare;
}

/* Lists the changes, but stops soon after half of the elements. */
INLINE void find(Compare *compare, Changes *found, const uint8_t *old, const uint8_t *new,
                 size_t nbytes, size_t width) {
    const uint64_t firsts = UINT64_MAX / (((uint64_t)1 << width) - 1); /* Of each element's bytes. */
    size_t at = 0;
    while (nbytes - at >= LINE && 2 * found->count <= nbytes / width) {
        uint64_t masks[CHUNK_BYTES / LINE], changed = 0;
        size_t lines = (nbytes - at < CHUNK_BYTES ? nbytes - at : CHUNK_BYTES) / LINE;
        for (size_t n = 0; n < lines; n++) {
            uint64_t mask = compare(old + at + n * LINE, new + at + n * LINE);
            for (size_t shift = 1; shift < width; shift *= 2)
                mask |= mask >> shift;
            masks[n] = mask & firsts, changed |= (uint64_t)(mask != 0) << n;
            prefetch(old + at + n * LINE), prefetch(new + at + n * LINE);
        }
        while (changed) { /* One loop and not two, since no branch could foresee a line's count. */
            size_t line = (size_t)__builtin_ctzll(changed);
            note(found, old, new, at + line * LINE + (size_t)__builtin_ctzll(masks[line]), width);
            masks[line] &= masks[line] - 1;
            changed &= changed - !masks[line];
        }
        at += lines * LINE;
    }
    for (; at < nbytes && 2 * found->count <= nbytes / width; at += width)
        if (load(old + at, width) != load(new + at, width))
            note(found, old, new, at, width);
}

/* ---- Writing a frame ---- */

INLINE unsigned bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

INLINE uint64_t low_bits(uint64_t value, unsigned count) {
    return value & (((uint64_t)1 << count) - 1);
}

/* How the numbers of one kind are written, by their lengths in bits. */
typedef struct {
    unsigned order;
    uint8_t classes[65], counts[65];
    uint64_t class_bits, other_bits; /* In all. */
} Code;

static Code code_of(unsigned order, const uint32_t *lengths, unsigned longest) {
    Code code = {.order = order};
    for (unsigned length = 0; length <= longest; length++) {
        code.classes[length] = (uint8_t)(length > order ? length - order : 0);
        code.counts[length] = (uint8_t)(length > order ? length - 1 : order);
        code.class_bits += (uint64_t)lengths[length] * (code.classes[length] + 1);
        code.other_bits += (uint64_t)lengths[length] * code.counts[length];
    }
    return code;
}

/* Returns the code with the lowest order of those that take the fewest bits. */
static Code best_code(const uint32_t *lengths) {
    unsigned longest = 64;
    while (longest && !lengths[longest])
        longest--;
    Code best = code_of(0, lengths, longest);
    for (unsigned order = 1; order <= longest; order++) {
        Code code = code_of(order, lengths, longest);
        if (code.class_bits + code.other_bits < best.class_bits + best.other_bits)
            best = code;
    }
    return best;
}

typedef struct {
    uint8_t *at;
    uint64_t pending;
    unsigned bits;
} Writer;

/* Writes up to FEW bits. It stores eight bytes, whatever it writes. */
INLINE void put(Writer *out, uint64_t value, unsigned bits) {
    out->pending |= value << out->bits;
    out->bits += bits;
    memcpy(out->at, &out->pending, 8);
    out->at += out->bits / 8;
    out->pending >>= out->bits & 56;
    out->bits &= 7;
}

INLINE void put_number(Writer *classes, Writer *bits, const Code *code, uint64_t number) {
    unsigned class = code->classes[bit_length(number)], count = code->counts[bit_length(number)];
    put(classes, 0, class / 2);
    put(classes, (uint64_t)1 << (class - class / 2), class - class / 2 + 1);
    put(bits, low_bits(number, count / 2), count / 2);
    put(bits, low_bits(number >> count / 2, count - count / 2), count - count / 2);
}

INLINE ptrdiff_t pack(Changes changes, uint8_t *frame, size_t most) {
    uint32_t gap_lengths[65] = {0}, step_lengths[65] = {0}, next = 0;
    for (size_t n = 0; n < changes.count; next = changes.positions[n++] + 1) {
        gap_lengths[bit_length(changes.positions[n] - next)]++;
        step_lengths[bit_length(changes.steps[n] - 1)]++;
    }
    const Code gaps = best_code(gap_lengths), steps = best_code(step_lengths);
    size_t class_bytes = (gaps.class_bits + steps.class_bits + 7) / 8;
    size_t other_bytes = (gaps.other_bits + steps.other_bits + 7) / 8;
    if (HEAD_BYTES + class_bytes + other_bytes > most)
        return TOO_LARGE;
    uint32_t head[3] = {(uint32_t)changes.count, (uint32_t)class_bytes, (uint32_t)other_bytes};
    memcpy(frame, head, sizeof head);
    frame[12] = (uint8_t)gaps.order, frame[13] = (uint8_t)steps.order;
    /* The second stream starts out further on, since the first stores past its end. */
    uint8_t *second = frame + HEAD_BYTES + class_bytes;
    Writer classes = {frame + HEAD_BYTES, 0, 0}, bits = {second + 8, 0, 0};
    next = 0;
    for (size_t n = 0; n < changes.count; next = changes.positions[n++] + 1) {
        uint64_t gap = changes.positions[n] - next, step = changes.steps[n] - 1;
        unsigned a = bit_length(gap), b = bit_length(step), low = gaps.counts[a];
        unsigned first = gaps.classes[a], both = first + steps.classes[b] + 2;
        if (__builtin_expect(both > FEW || low + steps.counts[b] > FEW, 0)) {
            put_number(&classes, &bits, &gaps, gap);
            put_number(&classes, &bits, &steps, step);
        } else {
            put(&classes, (uint64_t)1 << first | (uint64_t)1 << (both - 1), both);
            put(&bits, low_bits(gap, low) | low_bits(step, steps.counts[b]) << low,
                low + steps.counts[b]);
        }
    }
    memmove(second, second + 8, other_bytes);
    return (ptrdiff_t)(HEAD_BYTES + class_bytes + other_bytes);
}

/* ---- Reading a frame ---- */

typedef struct {
    const uint8_t *classes, *bits;
    size_t class_bytes, other_bytes;
    size_t next_class, next_bit; /* In bits. */
    size_t left;                 /* The changes that have yet to be taken. */
    unsigned gap_order, step_order, step_bits;
    uint64_t end, step; /* Of the last change: its position plus 1, and its step. */
} Reader;

/* Returns at least FEW bits of a stream from bit `at` on, with zeros for those past its end. */
INLINE uint64_t peek(const uint8_t *bytes, size_t length, size_t at) {
    uint64_t word = 0;
    if (__builtin_expect(at / 8 + 8 <= length, 1))
        word = load(bytes + at / 8, 8);
    else
        for (size_t n = at / 8; n < length; n++)
            word |= (uint64_t)bytes[n] << 8 * (n - at / 8);
    return word >> at % 8;
}

INLINE uint64_t take(Reader *in, unsigned count) {
    uint64_t word = peek(in->bits, in->other_bytes, in->next_bit);
    in->next_bit += count;
    return low_bits(word, count);
}

/* Reads a number of any length. Returns 0 if it has more than `most` bits, or none is left. */
INLINE int take_number(Reader *in, unsigned order, unsigned most, uint64_t *number) {
    unsigned class = 0;
    while (!(peek(in->classes, in->class_bytes, in->next_class++) & 1))
        if (++class > most)
            return 0;
    if (order + class > most)
        return 0;
    unsigned is_long = class != 0, count = order + class - is_long;
    *number = take(in, count / 2);
    *number |= take(in, count - count / 2) << count / 2 | (uint64_t)is_long << count % 64;
    return 1;
}

/* Reads the next change. Returns 0 if that is malformed, or lies past so many elements. */
INLINE int take_change(Reader *in, size_t elements) {
    uint64_t word = peek(in->classes, in->class_bytes, in->next_class), gap, step;
    uint64_t later = word & (word - 1), stop = (uint64_t)1 << 63;
    unsigned first = __builtin_ctzll(word | stop), both = __builtin_ctzll(later | stop) + 1;
    unsigned second = both - first - 2;
    unsigned low = in->gap_order + first - !!first, high = in->step_order + second - !!second;
    if (__builtin_expect(both <= FEW && low < 32 && high < in->step_bits && low + high <= FEW, 1)) {
        uint64_t bits = take(in, low + high);
        in->next_class += both;
        gap = low_bits(bits, low) | (uint64_t)!!first << low;
        step = bits >> low | (uint64_t)!!second << high;
    } else if (!take_number(in, in->gap_order, 32, &gap) ||
               !take_number(in, in->step_order, in->step_bits, &step)) {
        return 0;
    }
    in->left--, in->end += gap + 1, in->step = (step + 1) & UINT64_MAX >> (64 - in->step_bits);
    return in->end <= elements;
}

/* Reads the head of a frame that lists changes. Returns 0 if that is malformed. */
INLINE int begin(Reader *in, const uint8_t *frame, size_t length, size_t elements, size_t width) {
    if (length < HEAD_BYTES)
        return 0;
    size_t count = load(frame, 4), class_bytes = load(frame + 4, 4);
    size_t other_bytes = load(frame + 8, 4);
    if (!count || count > elements || HEAD_BYTES + (uint64_t)class_bytes + other_bytes != length)
        return 0;
    const uint8_t *classes = frame + HEAD_BYTES;
    *in = (Reader){classes,   classes + class_bytes, class_bytes, other_bytes, 0, 0, count,
                   frame[12], frame[13],             8 * (unsigned)width,      0, 0};
    return 1;
}

/* Says whether the changes have taken exactly all of the frame. */
INLINE int is_at_end(const Reader *in) {
    return (in->next_class + 7) / 8 == in->class_bytes && (in->next_bit + 7) / 8 == in->other_bytes &&
           !peek(in->classes, in->class_bytes, in->next_class);
}

INLINE ptrdiff_t unpack(Changes found, const uint8_t *frame, size_t length, size_t elements,
                        size_t width) {
    Reader in;
    if (!begin(&in, frame, length, elements, width))
        return MALFORMED;
    for (; in.left; found.count++) {
        if (!take_change(&in, elements))
            return MALFORMED;
        found.positions[found.count] = (uint32_t)(in.end - 1), found.steps[found.count] = in.step;
    }
    return is_at_end(&in) ? (ptrdiff_t)found.count : MALFORMED;
}

/* Patches a chunk at a time in the cache, while the next is on its way from memory. */
INLINE ptrdiff_t decode(Stream *stream, const uint8_t *frame, size_t length, const uint8_t *old,
                        uint8_t *new, size_t nbytes, size_t width) {
    Reader in;
    if (!begin(&in, frame, length, nbytes / width, width) || !take_change(&in, nbytes / width))
        return MALFORMED;
    for (size_t at = 0; at < nbytes; at += CHUNK_BYTES) {
        size_t size = nbytes - at < CHUNK_BYTES ? nbytes - at : CHUNK_BYTES;
        uint8_t chunk[CHUNK_BYTES], *patched = old == new ? new + at : chunk;
        if (old != new) {
            size_t n = 0;
            for (; size - n >= LINE; n += LINE)
                memcpy(chunk + n, old + at + n, LINE), prefetch(old + at + n);
            memcpy(chunk + n, old + at + n, size - n);
        }
        while (in.end <= (at + size) / width) {
            uint8_t *element = patched + ((in.end - 1) * width - at);
            uint64_t value = load(element, width) + (in.step >> 1 ^ -(in.step & 1));
            memcpy(element, &value, width);
            if (!in.left)
                in.end = UINT64_MAX;
            else if (!take_change(&in, nbytes / width))
                return fence(), MALFORMED;
        }
        if (old != new)
            stream_bytes(stream, new + at, chunk, size);
    }
    fence();
    return is_at_end(&in) ? 0 : MALFORMED;
}

/* ---- All of the above, once for each set of instructions ---- */

#define BY_WIDTH(function, ...)                                                                    \
    (width == 1   ? function(__VA_ARGS__, 1)                                                       \
     : width == 2 ? function(__VA_ARGS__, 2)                                                       \
     : width == 4 ? function(__VA_ARGS__, 4)                                                       \
                  : function(__VA_ARGS__, 8))

typedef struct {
    void (*copy)(const uintptr_t *, size_t);
    size_t (*find)(Changes, const uint8_t *, const uint8_t *, size_t, size_t);
    ptrdiff_t (*pack)(Changes, uint8_t *, size_t);
    ptrdiff_t (*unpack)(Changes, const uint8_t *, size_t, size_t, size_t);
    ptrdiff_t (*decode)(const uint8_t *, size_t, const uint8_t *, uint8_t *, size_t, size_t);
} Kernels;

#define KERNELS(name, TARGET, stream)                                                              \
    TARGET static void copy_##name(const uintptr_t *copies, size_t count) {                        \
        copy(stream, copies, count);                                                               \
    }                                                                                              \
    TARGET static size_t find_##name(Changes found, const uint8_t *old, const uint8_t *new,        \
                                     size_t nbytes, size_t width) {                                \
        BY_WIDTH(find, compare_##name, &found, old, new, nbytes);                                  \
        return found.count;                                                                        \
    }                                                                                              \
    TARGET static ptrdiff_t pack_##name(Changes changes, uint8_t *frame, size_t most) {            \
        return pack(changes, frame, most);                                                         \
    }                                                                                              \
    TARGET static ptrdiff_t unpack_##name(Changes found, const uint8_t *frame, size_t length,      \
                                          size_t elements, size_t width) {                         \
        return unpack(found, frame, length, elements, width);                                      \
    }                                                                                              \
    TARGET static ptrdiff_t decode_##name(const uint8_t *frame, size_t length, const uint8_t *old, \
                                          uint8_t *new, size_t nbytes, size_t width) {             \
        return BY_WIDTH(decode, stream, frame, length, old, new, nbytes);                          \
    }                                                                                              \
    static const Kernels name = {copy_##name, find_##name, pack_##name, unpack_##name,             \
                                 decode_##name};

KERNELS(plain, , stream_plain)
#if defined(__x86_64__)
KERNELS(avx2, AVX2, stream_avx2)
KERNELS(avx512, AVX512, stream_avx2)
#elif defined(__aarch64__)
KERNELS(neon, , stream_plain)
#endif

static const Kernels *chosen = &plain;

/* ---- The library. `width` is 1, 2, 4 or 8, and divides `nbytes`. `positions` and `steps` have
 * room for one change of each element. ---- */

/* Uses that set of instructions from now on. Returns 0 if this CPU lacks it. */
EXPORT int tensord_use(const char *name) {
    const Kernels *found = strcmp(name, "plain") ? NULL : &plain;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
        if (!strcmp(name, "avx2"))
            found = &avx2;
        if (!strcmp(name, "avx512") && __builtin_cpu_supports("avx512bw"))
            found = &avx512;
    }
#elif defined(__aarch64__)
    if (!strcmp(name, "neon"))
        found = &neon;
#endif
    chosen = found ? found : chosen;
    return found != NULL;
}

/* Each copy is three numbers: the target's address, the source's, and the length. */
EXPORT void tensord_copy(const uintptr_t *copies, size_t count) { chosen->copy(copies, count); }

/* Writes the frame of some changes, and returns its length. If that would be over `most`, it
 * returns TOO_LARGE. `frame` must have 16 bytes more than that. */
EXPORT ptrdiff_t tensord_pack(uint32_t *positions, uint64_t *steps, size_t count, uint8_t *frame,
                              size_t most) {
    return chosen->pack((Changes){positions, steps, count}, frame, most);
}

/* Reads the changes that a frame lists. Returns their count, or MALFORMED. */
EXPORT ptrdiff_t tensord_unpack(const uint8_t *frame, size_t length, size_t elements, size_t width,
                                uint32_t *positions, uint64_t *steps) {
    return chosen->unpack((Changes){positions, steps, 0}, frame, length, elements, width);
}

/* Writes a window's frame, as tensord_pack does. Returns 0 if nothing has changed, and TOO_LARGE if
 * over half has or the frame would be no shorter than the window. */
EXPORT ptrdiff_t tensord_encode(const uint8_t *old, const uint8_t *new, size_t nbytes, size_t width,
                                uint32_t *positions, uint64_t *steps, uint8_t *frame) {
    size_t count = chosen->find((Changes){positions, steps, 0}, old, new, nbytes, width);
    if (2 * count > nbytes / width)
        return TOO_LARGE;
    return count ? tensord_pack(positions, steps, count, frame, nbytes - 1) : 0;
}

/* Fills `new` from `old`, which may be the same, and a frame that lists changes. Returns 0, or
 * MALFORMED with `new` partly filled. */
EXPORT ptrdiff_t tensord_decode(const uint8_t *frame, size_t length, const uint8_t *old,
                                uint8_t *new, size_t nbytes, size_t width) {
    return chosen->decode(frame, length, old, new, nbytes, width);
}

/* Encodes many windows in one call. Each is five numbers: the first four arguments of
 * tensord_encode, and a place for its result. The frames go to `frames`, end to end. */
EXPORT void tensord_encode_all(uintptr_t *w, size_t count, uint32_t *positions, uint64_t *steps,
                               uint8_t *frames) {
    for (; count--; w += 5) {
        ptrdiff_t length = tensord_encode((const uint8_t *)w[0], (const uint8_t *)w[1], w[2], w[3],
                                          positions, steps, frames);
        w[4] = (uintptr_t)length, frames += length > 0 ? length : 0;
    }
}

/* Decodes many windows in one call. Each is seven numbers: the arguments of tensord_decode, and a
 * place for its result. */
EXPORT void tensord_decode_all(uintptr_t *w, size_t count) {
    for (; count--; w += 7)
        w[6] = (uintptr_t)tensord_decode((const uint8_t *)w[0], w[1], (const uint8_t *)w[2],
                                         (uint8_t *)w[3], w[4], w[5]);
}
