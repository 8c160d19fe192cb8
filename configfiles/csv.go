package configfiles

import (
	"bytes"
	"errors"
	"slices"

	"github.com/gocarina/gocsv"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

var bucketTable = table.Options{MaxBytes: maxBucketBytes, Headers: []table.Header{
	{Required: []string{"phase", "batch_size", "seq_or_block"}, Optional: []string{"context_blocks"}},
}}

// bucketRow is a row of a file in which no bucket has context.
type bucketRow struct {
	Phase      string      `csv:"phase"`
	Batch      table.Whole `csv:"batch_size"`
	SeqOrBlock table.Whole `csv:"seq_or_block"`
}

// contextRow is a row of any file.
type contextRow struct {
	Phase      string      `csv:"phase"`
	Batch      table.Whole `csv:"batch_size"`
	SeqOrBlock table.Whole `csv:"seq_or_block"`
	Context    contextCell `csv:"context_blocks"`
}

// contextCell is a number that a decode bucket may leave out.
type contextCell int

const emptyCell contextCell = -1

func (c *contextCell) UnmarshalCSV(text string) error {
	if text == "" {
		*c = emptyCell
		return nil
	}
	blocks, err := table.ParseWhole(text)
	*c = contextCell(blocks)
	return err
}

func (r contextRow) bucket() (bucketing.Shape, error) {
	phase, err := bucketing.ParsePhase(r.Phase)
	bucket := bucketing.PrefillShape(int(r.Batch), int(r.SeqOrBlock), int(r.Context))
	switch {
	case err != nil:
		return bucket, err
	case phase == bucketing.Prefill && r.Context == emptyCell:
		return bucket, errors.New("context_blocks is empty: want a number")
	case phase == bucketing.Decode && r.Context > 0:
		return bucket, errors.New("a decode bucket has its blocks in seq_or_block: set context_blocks to 0")
	case phase == bucketing.Decode:
		bucket = bucketing.DecodeShape(int(r.Batch), int(r.SeqOrBlock))
	}
	return bucket, bucket.Validate()
}

func decodeCSV(name string, text []byte) (bucketing.Set, error) {
	rows, err := table.NewReader(bytes.NewReader(text), name, bucketTable)
	if err != nil {
		return nil, err
	}
	buckets := make([]bucketing.Shape, 0, min(bytes.Count(text, []byte("\n")), bucketing.MaxBuckets))
	err = table.Decode(rows, func(row contextRow) error {
		if len(buckets) == bucketing.MaxBuckets {
			return errTooManyBuckets
		}
		bucket, err := row.bucket()
		buckets = append(buckets, bucket)
		return err
	})
	return bucketing.NewSet(buckets...), err
}

func encodeCSV(buckets bucketing.Set) ([]byte, error) {
	short := make([]bucketRow, len(buckets))
	long := make([]contextRow, len(buckets))
	for i, bucket := range buckets {
		size, context := bucket.Query, bucket.Blocks
		if bucket.Phase == bucketing.Decode {
			size, context = bucket.Blocks, 0
		}
		short[i] = bucketRow{bucket.Phase.String(), table.Whole(bucket.Batch), table.Whole(size)}
		long[i] = contextRow{short[i].Phase, short[i].Batch, short[i].SeqOrBlock, contextCell(context)}
	}
	if slices.ContainsFunc(long, func(row contextRow) bool { return row.Context > 0 }) {
		return gocsv.MarshalBytes(long)
	}
	return gocsv.MarshalBytes(short)
}

// amendCSV keeps the title above the header, which is the only place for a comment.
func amendCSV(old []byte, buckets bucketing.Set) ([]byte, error) {
	rows, err := table.NewReader(bytes.NewReader(old), "the old text", bucketTable)
	if err != nil {
		return nil, err
	}
	title := bytes.SplitAfterN(old, []byte("\n"), rows.TitleLines()+1)[:rows.TitleLines()]
	text, err := encodeCSV(buckets)
	return slices.Concat(append(title, text)...), err
}
