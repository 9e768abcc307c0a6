// Package picture makes an image fit a service's limits, by converting it or scaling it down.
//
// Begin with [Fit].
package picture

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"image"
	"image/color"
	"image/draw"
	_ "image/gif" // It registers a format.
	"image/jpeg"
	"image/png"
	"math"
	"sync"

	_ "golang.org/x/image/bmp" // Each of these registers a format.
	_ "golang.org/x/image/tiff"
	_ "golang.org/x/image/webp"

	"github.com/keel-agents/keel/internal/cache"
)

// Limits is what a service takes of one image. All take PNG and JPEG.
type Limits struct {
	// Side and Pixels bound the longer side and the area, unless they are 0.
	Side, Pixels int
	Bytes        int
	GIF, WebP    bool
}

const (
	// maxDecoded bounds the memory of a decoded image, since a small file can claim any size.
	maxDecoded = 256 << 20
	// maxScaledPixels bounds that of the result. Services scale a larger image down themselves.
	maxScaledPixels = 8_000_000
	jpegQuality     = 85
)

var errCorrupt = errors.New("its file is damaged, or of a kind that cannot be read")

type key struct {
	digest [sha256.Size]byte
	limits Limits
}

// outcome has no data and no error for an image that fits as it is.
type outcome struct {
	data []byte
	err  error
}

var (
	// outcomes spares the work at each later step, whose request has the same images.
	outcomes = cache.New[key, outcome](64 << 20)
	// decoding lets one image be in memory at a time.
	decoding sync.Mutex
)

// Fit returns an image as it is if it is sound and within the limits, and otherwise a PNG or
// JPEG of it that is. The same input always gives the same bytes, which the caller must not
// change. The error, for one that is damaged or too large to decode, is worded for a model.
func Fit(data []byte, limits Limits) ([]byte, error) {
	k := key{sha256.Sum256(data), limits}
	o, known := outcomes.Get(k)
	if !known {
		o.data, o.err = fit(data, limits)
		outcomes.AddSized(k, o, cap(o.data))
	}
	if o.data == nil && o.err == nil {
		return data, nil
	}
	return o.data, o.err
}

func fit(data []byte, limits Limits) ([]byte, error) {
	config, format, err := image.DecodeConfig(bytes.NewReader(data))
	if err != nil || config.Width <= 0 || config.Height <= 0 {
		return nil, errCorrupt
	}
	taken := format == "png" || format == "jpeg" || format == "gif" && limits.GIF || format == "webp" && limits.WebP
	fits := taken && len(data) <= limits.Bytes && limits.scale(config) == 1
	if decodedSize(config, format) > maxDecoded {
		if fits {
			return nil, nil
		}
		return nil, fmt.Errorf("at %d by %d pixels it is too large to scale down", config.Width, config.Height)
	}

	decoding.Lock()
	defer decoding.Unlock()
	decoded, _, err := image.Decode(bytes.NewReader(data))
	switch {
	case fits && (err == nil || isUnsupported(err, format, data)):
		return nil, nil
	case err != nil || decoded.Bounds().Empty():
		return nil, errCorrupt
	}
	limits.Pixels = maxScaledPixels
	for scale := limits.scale(config); ; scale *= 0.7 {
		small := shrink(decoded, scale)
		encoded, err := encode(small, format, data, limits.Bytes)
		if err != nil || len(encoded) <= limits.Bytes {
			return encoded, err
		}
		if small.Rect.Size() == image.Pt(1, 1) {
			return nil, errors.New("it cannot be made small enough")
		}
	}
}

// scale returns the factor, of at most 1, that brings an image within the limits on its size.
func (l Limits) scale(c image.Config) float64 {
	scale := 1.0
	if l.Side > 0 {
		scale = min(scale, float64(l.Side)/float64(max(c.Width, c.Height)))
	}
	if l.Pixels > 0 {
		scale = min(scale, math.Sqrt(float64(l.Pixels)/float64(c.Width)/float64(c.Height)))
	}
	return scale
}

// decodedSize estimates the bytes of a decoded image.
func decodedSize(c image.Config, format string) float64 {
	perPixel := 4.0
	if c.ColorModel == color.RGBA64Model || c.ColorModel == color.NRGBA64Model || format == "tiff" {
		perPixel = 8
	}
	// Scaling keeps some 40 bytes for each column, which counts in a very wide image.
	return float64(c.Width) * (float64(c.Height)*perPixel + 40)
}

// isUnsupported reports whether an image failed to decode for a feature that Go lacks, and a service may have.
func isUnsupported(err error, format string, data []byte) bool {
	_, rareJPEG := errors.AsType[jpeg.UnsupportedError](err)
	return rareJPEG || format == "webp" && bytes.Contains(data, []byte("ANMF")) // an animation's frame
}

// encode prefers PNG, which keeps a screenshot's text sharp, unless the original is a JPEG or that is too large.
func encode(img *image.RGBA, format string, original []byte, maxBytes int) ([]byte, error) {
	var out bytes.Buffer
	if format != "jpeg" {
		err := png.Encode(&out, img)
		if err != nil || out.Len() <= maxBytes {
			return bytes.Clone(out.Bytes()), err
		}
		out.Reset()
	}
	onWhite(img)
	if err := jpeg.Encode(&out, img, &jpeg.Options{Quality: jpegQuality}); err != nil {
		return nil, err
	}
	// A camera records in Exif which way up its photo is.
	const startOfImage = 2
	return bytes.Join([][]byte{out.Bytes()[:startOfImage], exif(original), out.Bytes()[startOfImage:]}, nil), nil
}

// exif returns a JPEG's Exif segment, or nil.
func exif(data []byte) []byte {
	rest, isJPEG := bytes.CutPrefix(data, []byte("\xff\xd8"))
	// Each segment is 0xff, a marker, and a length that counts itself. The application's come first.
	for isJPEG && len(rest) >= 4 && rest[0] == 0xff && rest[1]&0xf0 == 0xe0 {
		end := 2 + int(rest[2])<<8 + int(rest[3])
		if end < 4 || end > len(rest) {
			return nil
		}
		if bytes.HasPrefix(rest[4:end], []byte("Exif\x00")) {
			return rest[:end]
		}
		rest = rest[end:]
	}
	return nil
}

// shrink scales an image down, making each pixel the mean of those that it covers. It works
// row by row, where the smooth scalers of x/image/draw take 32 bytes for each pixel.
func shrink(src image.Image, scale float64) *image.RGBA {
	from := src.Bounds()
	scaled := func(side int) int { return max(int(float64(side)*scale), 1) }
	width, height := scaled(from.Dx()), scaled(from.Dy())
	dst, row := image.NewRGBA(image.Rect(0, 0, width, height)), image.NewRGBA(image.Rect(0, 0, from.Dx(), 1))
	sums := make([]int64, 4*from.Dx())
	for y := range height {
		top, bottom := y*from.Dy()/height, (y+1)*from.Dy()/height
		clear(sums)
		for line := top; line < bottom; line++ {
			draw.Draw(row, row.Rect, src, from.Min.Add(image.Pt(0, line)), draw.Src)
			for i, value := range row.Pix {
				sums[i] += int64(value)
			}
		}
		for x := range width {
			left, right := x*from.Dx()/width, (x+1)*from.Dx()/width
			for channel := range 4 {
				var sum int64
				for column := left; column < right; column++ {
					sum += sums[4*column+channel]
				}
				dst.Pix[dst.PixOffset(x, y)+channel] = uint8(sum / int64((right-left)*(bottom-top)))
			}
		}
	}
	return dst
}

// onWhite puts an image on a white background, since JPEG would show what is transparent as black.
func onWhite(img *image.RGBA) {
	for i := range img.Pix {
		img.Pix[i] += 0xff - img.Pix[i|3] // The colours are premultiplied, and alpha comes last.
	}
}
