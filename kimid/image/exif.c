#include <libexif/exif-data.h>
#include <string.h>

#include "base/buffer.h"
#include "base/numbers.h"
#include "kimid/image/format.h"

KD_DEFINE_AUTO(ExifData, exif_data_unref)

/* libexif wants this before the data. JPEG has it; PNG and WebP should not, but some writers add it. */
static const char PREFIX[6] = "Exif\0";
enum { MAX_EXIF_BYTES = 1 << 16 }; /* libexif reads no further */

static unsigned orientation_tag(ExifData *exif) {
    const ExifEntry *entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
    if (entry && entry->format == EXIF_FORMAT_SHORT && entry->size >= sizeof(ExifShort))
        return exif_get_short(entry->data, exif_data_get_byte_order(exif));
    if (entry && entry->format == EXIF_FORMAT_LONG && entry->size >= sizeof(ExifLong))
        return exif_get_long(entry->data, exif_data_get_byte_order(exif));
    return 0;
}

int image_orientation(const image_header *header, unsigned *out, kd_error *err) {
    *out = 1;
    if (header->exif_size < sizeof PREFIX)
        return 0;
    KD_AUTO_BUFFER data = {0};
    if (memcmp(header->exif, PREFIX, sizeof PREFIX) != 0)
        kd_buffer_append(&data, PREFIX, sizeof PREFIX);
    kd_buffer_append(&data, header->exif, kd_min(header->exif_size, MAX_EXIF_BYTES));
    KD_AUTO(ExifData) *exif = exif_data_new();
    if (data.failed || !exif)
        return kd_no_memory(err);
    exif_data_load_data(exif, (const unsigned char *)data.data, data.size);
    unsigned orientation = orientation_tag(exif);
    if (orientation >= 1 && orientation <= 8)
        *out = orientation;
    return 0;
}
