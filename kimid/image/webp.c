/* webp.c - WebP through libwebp. A still image is read as an animation of one frame. */
#include <webp/decode.h>
#include <webp/demux.h>

#include "kimid/image/format.h"

KD_DEFINE_AUTO(WebPDemuxer, WebPDemuxDelete)

static int open_webp(image_source source, WebPDemuxer **webp, kd_error *err) {
    WebPDemuxState state;
    *webp = WebPDemuxPartial(&(WebPData){source.bytes, source.size}, &state);
    if (state == WEBP_DEMUX_PARSE_ERROR)
        return image_damaged(err, "WebP", "its chunks are invalid");
    if (state != WEBP_DEMUX_DONE)
        return image_truncated(err, "WebP");
    return *webp ? 0 : kd_no_memory(err);
}

static int read_header(image_source source, image_header *out, kd_error *err) {
    int width = 0, height = 0;
    bool readable = WebPGetInfo(source.bytes, source.size, &width, &height);
    out->size = (image_size){width, height};
    KD_AUTO(WebPDemuxer) *webp = NULL;
    KD_TRY(open_webp(source, &webp, err));
    if (!readable)
        return image_damaged(err, "WebP", "its header is invalid");
    WebPChunkIterator exif;
    if (WebPDemuxGetChunk(webp, "EXIF", 1, &exif)) {
        out->exif = exif.chunk.bytes;
        out->exif_size = exif.chunk.size;
        WebPDemuxReleaseChunkIterator(&exif);
    }
    return 0;
}

/* The demuxer has checked that the frame lies on the canvas, the rest of which stays transparent black. */
static int decode(image_source source, image_size size, bitmap *out, kd_error *err) {
    KD_AUTO(WebPDemuxer) *webp = NULL;
    KD_TRY(open_webp(source, &webp, err));
    WebPBitstreamFeatures features;
    KD_CLEANUP(WebPDemuxReleaseIterator) WebPIterator frame = {0};
    if (WebPGetFeatures(source.bytes, source.size, &features) != VP8_STATUS_OK || !WebPDemuxGetFrame(webp, 1, &frame))
        return image_damaged(err, "WebP", "it holds no picture");
    KD_TRY(bitmap_new(features.has_alpha ? BITMAP_ALPHA : BITMAP_PLAIN, size, out, err));
    uint8_t *corner = bitmap_at(out, frame.x_offset, frame.y_offset);
    size_t room = bitmap_at(out, 0, size.height) - corner;
    if (!(features.has_alpha ? WebPDecodeRGBAInto : WebPDecodeRGBInto)(frame.fragment.bytes, frame.fragment.size,
                                                                       corner, room, (int)out->y_step))
        return image_damaged(err, "WebP", "its pixels cannot be decoded");
    return 0;
}

const image_format IMAGE_WEBP = {"WebP", read_header, decode};
