// Checks that the compressed data of each baseline JPEG holds exactly the blocks that its header promises.
// The hardware decoder reports nothing when data is missing, and leaves pixels of an earlier image in its place.
//
// One block per file. Each thread decodes a stretch from a guessed state; Huffman codes fall into step by themselves,
// so starting again from the state in which the stretch before ended settles all of them within a few rounds.

constexpr int THREADS = 512;
// Most symbols are found by their first 10 bits. Longer codes mostly start with 6 ones, and are found by the next 10.
constexpr int QUICK = 1024;
constexpr unsigned LONG_CODE = 0xFC000000;

struct Table { int limits[17], offsets[17]; const unsigned char* symbols; };  // by code length
// `pending` starts with the `count` bits that are read but not decoded. `block` counts within an MCU.
struct State { unsigned long long pending; int count, block, coefficient; };

__device__ int number(const unsigned char* p) { return p[0] << 8 | p[1]; }

// For the symbol that `bits` start with: the bits it takes, plus 256 times the coefficients it covers. 0 if none does.
__device__ int look_up(const Table& table, bool ac, unsigned bits, int longest) {
    for (int length = 1; length <= longest; ++length) {
        const int code = bits >> (32 - length);
        if (code >= table.limits[length]) continue;
        const int symbol = table.symbols[code + table.offsets[length]], size = symbol & 15;
        return length + size + 256 * (!ac ? 1 : size || symbol == 0xF0 ? symbol / 16 + 1 : 64);
    }
    return 0;
}

// The tables are DC 0, DC 1, AC 0 and AC 1. `choices` has a bit for each block of an MCU: DC from bit 0, AC from bit 8.
struct Header { Table tables[4]; int start, blocks, per_mcu, choices; };

// The host has checked the order and lengths of the segments, and the frame.
__device__ bool read_header(const unsigned char* file, Header& header) {
    int defined = 0;
    const unsigned char* frame = nullptr;
    for (const unsigned char* segment = file + 2;; segment += 2 + number(segment + 2)) {
        const unsigned char *p = segment + 4, *end = segment + 2 + number(segment + 2);
        if (segment[1] == 0xC0) frame = p;
        while (segment[1] == 0xC4 && p < end) {
            if (end - p < 17 || *p & 0xEE) return false;
            const int index = *p / 16 * 2 + *p % 16;
            Table& table = header.tables[index];
            int count = 0;
            for (int length = 1, code = 0; length <= 16; ++length, code *= 2) {
                table.offsets[length] = count - code;
                table.limits[length] = code += p[length];
                count += p[length];
                if (code >= 1 << length) return false;
            }
            table.symbols = p + 17;
            p += 17 + count;
            defined |= 1 << index;
            if (p > end) return false;
        }
        if (segment[1] != 0xDA) continue;
        const int across = frame[7] / 16, down = frame[7] % 16;
        header.start = end - file;
        header.choices = 0;
        header.per_mcu = across * down + p[0] - 1;
        if (p[0] != frame[5] || header.per_mcu < 1 || header.per_mcu > 6) return false;
        header.blocks = ((number(frame + 3) - 1) / (8 * across) + 1) * ((number(frame + 1) - 1) / (8 * down) + 1) * header.per_mcu;
        for (int block = 0; block < header.per_mcu; ++block) {
            const int both = p[2 + 2 * max(0, block - across * down + 1)];
            header.choices |= (both / 16 | both % 16 << 8) << block;
            if (both & 0xEE || !(defined >> both / 16 & 1) || !(defined >> (2 + both % 16) & 1)) return false;
        }
        for (int index = 0; index < 4; ++index)
            for (int length = 1; length <= 16 && !(defined >> index & 1); ++length) header.tables[index].limits[length] = 0;
        return true;
    }
}

// `spans` has the offset of each of the `count` files in `files`, then the size of each.
extern "C" __global__ void __launch_bounds__(THREADS) scan(
    const unsigned char* __restrict__ files, const int* __restrict__ spans, int count, int* whole) {
    __shared__ Header header;
    __shared__ unsigned short quick[4][2 * QUICK];
    __shared__ State exits[THREADS];
    __shared__ int readable, last, total, faults;  // `last` is the thread whose stretch holds the closing marker
    const int t = threadIdx.x, threads = blockDim.x, offset = spans[blockIdx.x];
    if (t == 0) {
        readable = read_header(files + offset, header);
        last = threads;
        whole[blockIdx.x] = total = faults = 0;
    }
    __syncthreads();
    if (!readable) return;
    for (int i = t; i < 4 * QUICK; i += threads) {
        const unsigned index = i / QUICK, bits = i % QUICK;
        quick[index][bits] = look_up(header.tables[index], index > 1, bits << 22, 10);
        quick[index][QUICK + bits] = look_up(header.tables[index], index > 1, LONG_CODE | bits << 16, 16);
    }
    __syncthreads();

    const unsigned* words = reinterpret_cast<const unsigned*>(files);
    const int start = offset + header.start, end = offset + spans[count + blockIdx.x];
    const int stretch = max((end - start) / 4 / threads + 2, 16), first = start / 4 + t * stretch;
    const int stop = min(first + stretch, (end + 3) / 4), choices = header.choices, per_mcu = header.per_mcu;
    State entry = {};
    int blocks = 0, wrong = 0;
    for (bool stale = first < stop; __syncthreads_or(stale);) {
        if (stale) {
            State s = entry;
            bool escaped = t && files[4 * first - 1] == 0xFF, closed = false;
            unsigned ahead = words[first];
            blocks = wrong = 0;
            // All threads of a warp take in a word at the same time, so none waits for another's load.
            for (int at = first; at < stop && !closed; ++at) {
                const unsigned word = ahead;
                ahead = words[min(at + 1, stop - 1)];
#pragma unroll
                for (int i = 0; i < 4; ++i) {  // The zero after an FF byte is dropped. A marker becomes FFFF, which is no code.
                    const unsigned long long byte = word >> 8 * i & 0xFF;
                    if (closed || 4 * at + i < start || 4 * at + i >= end) continue;
                    if (!escaped || byte) {
                        s.pending |= (escaped ? 0xFF : byte) << (56 - s.count);
                        s.count += 8;
                    }
                    closed = escaped && byte && byte / 8 != 0xD0 / 8;
                    escaped = byte == 0xFF;
                }
                for (const int least = closed ? 1 : 32; s.count >= least;) {
                    const unsigned bits = s.pending >> 32;
                    int step = 16 + s.count % 8;
                    if (bits >= 0xFFFF0000) {
                        wrong |= s.block | s.coefficient;
                        s.block = s.coefficient = 0;
                    } else {
                        const int index = s.coefficient ? 2 + (choices >> (8 + s.block) & 1) : choices >> s.block & 1;
                        step = quick[index][bits >= LONG_CODE ? QUICK + (bits >> 16) % QUICK : bits >> 22];
                        if (!step && !(step = look_up(header.tables[index], index > 1, bits, 16))) wrong = step = 1;
                    }
                    s.pending <<= step % 256;
                    s.count -= step % 256;
                    s.coefficient += step / 256;
                    if (s.coefficient > 63) {
                        ++blocks;
                        s.coefficient = 0;
                        s.block = s.block + 1 == per_mcu ? 0 : s.block + 1;
                    }
                }
            }
            // The last step must be the closing marker, not a code that ran into it.
            if (closed) {
                wrong |= s.count | s.block | s.coefficient;
                atomicMin(&last, t);
            }
            exits[t] = s;
        }
        __syncthreads();
        const State before = t && t <= last && first < stop ? exits[t - 1] : entry;
        stale = before.pending != entry.pending || before.count != entry.count || before.block != entry.block ||
                before.coefficient != entry.coefficient;
        entry = before;
    }
    if (t <= last) {
        atomicAdd(&total, blocks);
        atomicOr(&faults, wrong);
    }
    __syncthreads();
    if (t == 0) whole[blockIdx.x] = last < threads && !faults && total == header.blocks;
}
