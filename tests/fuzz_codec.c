/* Feeds the decoder damaged and random frames. `make fuzz` builds it with the sanitizers.
 *
 * Every buffer has exactly its stated size, so a read or a write past one ends the run.
 * Usage: fuzz_codec SECONDS [SEED]
 */

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "../client/tensord/_common/kernels.c"

static uint64_t state;

static uint64_t below(uint64_t bound) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 16) % bound;
}

static void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "%s, at the state %llu\n", what, (unsigned long long)state);
        exit(1);
    }
}

static uint8_t *copy_of(const uint8_t *bytes, size_t length) {
    return memcpy(malloc(length), bytes, length);
}

/* Changes a frame, mostly so that its stated lengths stay true. Returns its new length. */
static size_t damage(uint8_t *frame, size_t length, size_t room) {
    for (uint64_t times = 1 + below(4); times--;) {
        size_t at = below(below(3) ? length : HEAD_BYTES), run = 1 + below(below(2) ? 1 : 40);
        int kind = (int)below(4), fill = below(2) ? 0 : 255;
        for (size_t n = at; n < at + run && n < length; n++)
            frame[n] = (uint8_t)(kind == 0 ? fill : kind == 1 ? (int)below(256) : frame[n] ^ 1 << below(8));
    }
    if (!below(4))
        length = below(2) ? below(length) + 1 : length + below(room - length + 1);
    if (length >= HEAD_BYTES && below(2)) {
        uint32_t sizes[2] = {(uint32_t)below(length - HEAD_BYTES + 1)};
        sizes[1] = (uint32_t)(length - HEAD_BYTES) - sizes[0];
        memcpy(frame + 4, sizes, sizeof sizes);
    }
    return length;
}

/* Returns how many of its damaged frames were refused. */
static int round_trip_and_damage(int tries) {
    size_t width = (size_t)1 << below(4), elements = 1 + below(below(4) ? 3000 : 60);
    size_t nbytes = elements * width, skew = below(64);
    uint8_t *old = malloc(nbytes), *new = malloc(nbytes), *frame = calloc(nbytes + 16, 1);
    uint8_t *skewed = malloc(skew + nbytes), *target = skewed + skew;
    uint32_t *positions = malloc(elements * sizeof *positions);
    uint64_t *steps = malloc(elements * sizeof *steps);
    uint64_t rarity = 1 + below(below(2) ? 8 : 900), reach = 1 + below(width);
    for (size_t n = 0; n < nbytes; n++) {
        old[n] = new[n] = (uint8_t)below(256);
        if (n % width < reach && !below(rarity))
            new[n] += (uint8_t)(below(2) ? 1 : below(256));
    }
    ptrdiff_t length = tensord_encode(old, new, nbytes, width, positions, steps, frame);
    int refused = 0;
    for (int n = 0; length > 0 && n <= tries; n++) {
        uint8_t *changed = copy_of(frame, nbytes + 16);
        size_t size = n ? damage(changed, (size_t)length, nbytes + 16) : (size_t)length;
        uint8_t *given = copy_of(changed, size), *in_place = copy_of(old, nbytes);
        int is_sound = !tensord_decode(given, size, old, target, nbytes, width);
        require(is_sound == !tensord_decode(given, size, in_place, in_place, nbytes, width),
                "decoding in place disagrees");
        require(is_sound == (tensord_unpack(given, size, elements, width, positions, steps) > 0),
                "unpacking disagrees");
        require(!is_sound || !memcmp(target, in_place, nbytes), "the two results differ");
        require(n || (is_sound && !memcmp(target, new, nbytes)), "a sound frame has failed");
        refused += !is_sound;
        free(changed), free(given), free(in_place);
    }
    free(old), free(new), free(frame), free(skewed), free(positions), free(steps);
    return refused;
}

int main(int count, char **arguments) {
    const char *names[] = {"plain", "avx2", "avx512", "neon"};
    long rounds = 0, refused = 0;
    require(count > 1, "usage: fuzz_codec SECONDS [SEED]");
    state = count > 2 ? strtoull(arguments[2], NULL, 10) : 0;
    for (time_t end = time(NULL) + atol(arguments[1]); time(NULL) < end;)
        if (tensord_use(names[below(4)]))
            rounds++, refused += round_trip_and_damage(50);
    require(refused > rounds, "hardly any frame was refused");
    printf("%ld windows, and %ld damaged frames refused\n", rounds, refused);
    return 0;
}
