// Takes a WAV file of 16 bits through the effect that audio_effect.py has learned. It must have the rate of that one's.
//
//     cc -O3 -march=native -I runs/effect examples/audio_effect.c runs/effect/effect.c -o effect
//     ./effect IN.wav OUT.wav

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "effect.h"

// One channel, whose samples lie `stride` bytes apart.
static void apply(unsigned char *sample, size_t frames, size_t stride) {
    effect_state state;
    effect_reset(&state);
    for (; frames--; sample += stride) {
        float dry = (int16_t)(sample[0] | sample[1] << 8) / 32768.0f, wet;
        effect_step(&state, &dry, &wet);
        const int level = wet < -1.0f ? -32768 : wet < 0.99998f ? (int)(wet * 32768.0f + 32768.5f) - 32768 : 32767;
        sample[0] = level & 255, sample[1] = level >> 8 & 255;
    }
}

static size_t number_at(const unsigned char *at, int bytes) { return bytes ? *at + 256 * number_at(at + 1, bytes - 1) : 0; }

static int fail(const char *path, const char *problem) {
    fprintf(stderr, "%s %s.\n", path, problem);
    return 2;
}

int main(int argc, char **argv) {
    if (argc != 3) return fail(argv[0], "takes IN.wav and OUT.wav");
    FILE *file = fopen(argv[1], "rb");
    const long length = file && !fseek(file, 0, SEEK_END) ? ftell(file) : 0;
    const size_t size = length > 0 ? (size_t)length : 0;
    unsigned char *const wav = malloc(size + 1);
    if (!size || !wav || fseek(file, 0, SEEK_SET) || fread(wav, 1, size, file) != size) return fail(argv[1], "cannot be read");
    fclose(file);

    size_t channels = 0, at = size >= 12 && !memcmp(wav, "RIFF", 4) ? 12 : size;
    for (; at + 8 <= size && memcmp(wav + at, "data", 4); at += 8 + (number_at(wav + at + 4, 4) + 1) / 2 * 2)
        if (at + 24 <= size && !memcmp(wav + at, "fmt ", 4) && number_at(wav + at + 22, 2) == 16)
            channels = number_at(wav + at + 10, 2);
    if (at + 8 > size || !channels) return fail(argv[1], "is no WAV file of 16 bits. Convert it: sox IN -b 16 OUT.wav");

    const size_t stated = number_at(wav + at + 4, 4), left = size - at - 8;  // One from a pipe states too many.
    for (size_t channel = 0; channel < channels; channel++)
        apply(wav + at + 8 + 2 * channel, (stated < left ? stated : left) / (2 * channels), 2 * channels);
    file = fopen(argv[2], "wb");
    if (!file || fwrite(wav, 1, size, file) != size || fclose(file)) return fail(argv[2], "cannot be written");
    free(wav);
    return 0;
}
