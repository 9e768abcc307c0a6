package picture

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"image"
	"image/color"
	"image/jpeg"
	"image/png"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/image/bmp"
)

func asPNG(t *testing.T, img image.Image) []byte {
	var data bytes.Buffer
	require.NoError(t, png.Encode(&data, img))
	return data.Bytes()
}

func TestAHeavyImageIsMadeLighterOnceAndAlwaysAlike(t *testing.T) {
	noise := image.NewNRGBA(image.Rect(0, 0, 300, 300))
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise.Pix)
	data, limits := asPNG(t, noise), Limits{Bytes: 10_000}
	first, err := Fit(data, limits)
	require.NoError(t, err)
	assert.LessOrEqual(t, len(first), limits.Bytes)
	_, err = jpeg.Decode(bytes.NewReader(first))
	require.NoError(t, err)

	cached, _ := Fit(data, limits)
	assert.Same(t, &first[0], &cached[0])
	outcomes.Purge()
	again, _ := Fit(data, limits)
	assert.Equal(t, first, again)
}

func TestScalingAveragesAndConverts(t *testing.T) {
	stripes := image.NewGray(image.Rect(0, 0, 4, 2))
	copy(stripes.Pix, []byte{0, 200, 0, 100, 0, 200, 0, 100})
	var data bytes.Buffer
	require.NoError(t, bmp.Encode(&data, stripes))
	fitted, err := Fit(data.Bytes(), Limits{Side: 2, Bytes: 1000})
	require.NoError(t, err)
	img, err := png.Decode(bytes.NewReader(fitted))
	require.NoError(t, err)
	assert.Equal(t, image.Rect(0, 0, 2, 1), img.Bounds())
	assert.Equal(t, []color.Color{color.RGBA{100, 100, 100, 255}, color.RGBA{50, 50, 50, 255}}, []color.Color{img.At(0, 0), img.At(1, 0)})
}

func TestAPhotoStaysTheRightWayUp(t *testing.T) {
	var plain bytes.Buffer
	require.NoError(t, jpeg.Encode(&plain, image.NewGray(image.Rect(0, 0, 40, 20)), nil))
	segment := []byte("\xff\xe1\x00\x0aExif\x00\x00up")
	fitted, err := Fit(slices.Concat(plain.Bytes()[:2], segment, plain.Bytes()[2:]), Limits{Side: 10, Bytes: 5000})
	require.NoError(t, err)
	assert.Equal(t, segment, exif(fitted))
	config, err := jpeg.DecodeConfig(bytes.NewReader(fitted))
	require.NoError(t, err)
	assert.Equal(t, 10, config.Width)
}

func TestASmallFileThatClaimsAHugeSizeIsNotDecoded(t *testing.T) {
	data := asPNG(t, image.NewGray(image.Rect(0, 0, 1, 1)))
	binary.BigEndian.PutUint32(data[16:], 60_000)
	binary.BigEndian.PutUint32(data[20:], 60_000)
	binary.BigEndian.PutUint32(data[29:], crc32.ChecksumIEEE(data[12:29]))
	_, err := Fit(data, Limits{Side: 8000, Bytes: 1000})
	assert.ErrorContains(t, err, "60000 by 60000 pixels")
}
