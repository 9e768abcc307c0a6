package bus

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// An object is its chunks, on a subject of their own, and a message that gives them a name. Keel
// writes these itself, since nats.go sends the name before the chunks are acknowledged, and with no
// guard. A full store could then keep a name with no chunks, and two writers chunks with no name.
// And it reads names from the stream's leader, where nats.go asks a replica that may be behind.

const (
	blobStream       = "OBJ_" + blobBucket
	blobNamePrefix   = "$O." + blobBucket + ".M."
	blobChunksPrefix = "$O." + blobBucket + ".C."
	blobChunkBytes   = 128 << 10
)

func blobNameSubject(name string) string {
	return blobNamePrefix + base64.URLEncoding.EncodeToString([]byte(name))
}

// objectIn returns the object that a message names, unless that was deleted or the message is corrupt.
func objectIn(msg Msg) (object jetstream.ObjectInfo, exists bool) {
	err := json.Unmarshal(msg.Data, &object)
	return object, err == nil && !object.Deleted
}

// lookUp returns the sequence of a name's last message, or 0, and whether it has an object.
func (bs *Blobs) lookUp(ctx context.Context, name string) (seq uint64, exists bool, _ error) {
	msg, err := bs.streams.Last(ctx, blobStream, blobNameSubject(name))
	_, exists = objectIn(msg)
	return msg.Seq, exists, ignoreNotFound(err)
}

// objects returns all objects by their names.
func (bs *Blobs) objects(ctx context.Context) (map[string]jetstream.ObjectInfo, error) {
	objects := map[string]jetstream.ObjectInfo{}
	for msg, err := range bs.streams.Scan(ctx, blobStream, blobNamePrefix+">", 0) {
		if err != nil {
			return nil, fmt.Errorf("list payloads: %w", err)
		}
		if object, exists := objectIn(msg); exists {
			objects[object.Name] = object
		} else {
			delete(objects, object.Name)
		}
	}
	return objects, nil
}

// create stores an object, unless there is one of its name.
func (bs *Blobs) create(ctx context.Context, name string, data []byte) error {
	seq, exists, err := bs.lookUp(ctx, name)
	if exists || err != nil {
		return err
	}
	digest := sha256.New()
	digest.Write(data)
	object := jetstream.ObjectInfo{
		ObjectMeta: jetstream.ObjectMeta{Name: name, Opts: &jetstream.ObjectMetaOptions{ChunkSize: blobChunkBytes}},
		Bucket:     blobBucket, NUID: rand.Text(), Size: uint64(len(data)), Digest: jetstream.GetObjectDigestValue(digest),
	}
	for chunk := range slices.Chunk(data, blobChunkBytes) {
		if _, err := bs.streams.publish(ctx, &nats.Msg{Subject: blobChunksPrefix + object.NUID, Data: chunk}); err != nil {
			return errors.Join(err, bs.removeChunks(ctx, object))
		}
		object.Chunks++
	}
	body, _ := json.Marshal(object) // Text and numbers always encode.
	msg := &nats.Msg{Subject: blobNameSubject(name), Data: body, Header: nats.Header{jetstream.MsgRollup: {jetstream.MsgRollupSubject}}}
	_, err = bs.streams.PublishGuarded(ctx, msg, msg.Subject, seq)
	if !errors.Is(err, ErrConflict) {
		return err // After an error the name may be stored all the same, so its chunks stay.
	}
	if err := bs.removeChunks(ctx, object); err != nil {
		return err
	}
	_, exists, err = bs.lookUp(ctx, name)
	if !exists && err == nil {
		return errors.New("it was deleted meanwhile")
	}
	return err
}

func (bs *Blobs) removeChunks(ctx context.Context, object jetstream.ObjectInfo) error {
	return bs.streams.Purge(ctx, blobStream, blobChunksPrefix+object.NUID, 0)
}

// RemoveUnfinished removes the chunks of payloads whose [Blobs.Put] was killed, and which so have
// no name. It leaves those that may still be being written.
func (bs *Blobs) RemoveUnfinished(ctx context.Context) error {
	return bs.removeUnfinished(ctx, blobTimeout)
}

func (bs *Blobs) removeUnfinished(ctx context.Context, age time.Duration) error {
	stream, err := bs.streams.js.Stream(ctx, blobStream)
	if err != nil {
		return err
	}
	info, err := stream.Info(ctx, jetstream.WithSubjectFilter(blobChunksPrefix+">"))
	if err != nil {
		return err
	}
	objects, err := bs.objects(ctx)
	if err != nil {
		return err
	}
	unnamed := info.State.Subjects
	for _, object := range objects {
		delete(unnamed, blobChunksPrefix+object.NUID)
	}
	for subject := range unnamed {
		last, err := bs.streams.Last(ctx, blobStream, subject)
		if err == nil && info.TimeStamp.Sub(last.Time) > age {
			err = bs.streams.Purge(ctx, blobStream, subject, 0)
		}
		if ignoreNotFound(err) != nil {
			return err
		}
	}
	return nil
}
