package configfiles

import (
	"errors"
	"slices"

	"github.com/gocarina/gocsv"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

var bucketTable = table.Options{MaxBytes: maxBucketBytes, Headers: []table.Header{
	{Required: []string{"phase", "batch_size", "seq_or_block"}, Optional: []string{"context_blocks"}},
}}

type bucketRow struct {
	Phase      string `csv:"phase"`
	Batch      int    `csv:"batch_size"`
	SeqOrBlock int    `csv:"seq_or_block"`
}

type contextRow struct {
	Phase      string `csv:"phase"`
	Batch      int    `csv:"batch_size"`
	SeqOrBlock int    `csv:"seq_or_block"`
	Context    int    `csv:"context_blocks"`
}

func readCSV(path string) (File, error) {
	rows, err := table.Open(path, bucketTable)
	if err != nil {
		return File{}, err
	}
	var buckets []bucketing.Shape
	for rows.Next() {
		phase, err := bucketing.ParsePhase(rows.Text(0))
		rows.Fail(err)
		bucket := bucketing.PrefillShape(rows.Int(1), rows.Int(2), 0)
		if phase == bucketing.Prefill {
			bucket.Blocks = rows.Int(3)
		} else if bucket = bucketing.DecodeShape(bucket.Batch, bucket.Query); rows.Text(3) != "" && rows.Int(3) != 0 {
			rows.Fail(errors.New("a decode bucket has its blocks in seq_or_block: set context_blocks to 0"))
		}
		rows.Fail(bucket.Validate())
		if buckets = append(buckets, bucket); len(buckets) > bucketing.MaxBuckets {
			rows.Fail(errTooManyBuckets)
		}
	}
	if err := errors.Join(rows.Err(), rows.Close()); err != nil {
		return File{}, err
	}
	return File{Buckets: bucketing.NewSet(buckets...)}, nil
}

func encodeCSV(file File) ([]byte, error) {
	short, long := make([]bucketRow, len(file.Buckets)), make([]contextRow, len(file.Buckets))
	for i, bucket := range file.Buckets {
		size, context := bucket.Query, bucket.Blocks
		if bucket.Phase == bucketing.Decode {
			size, context = bucket.Blocks, 0
		}
		short[i] = bucketRow{bucket.Phase.String(), bucket.Batch, size}
		long[i] = contextRow{bucket.Phase.String(), bucket.Batch, size, context}
	}
	if slices.ContainsFunc(long, func(row contextRow) bool { return row.Context > 0 }) {
		return gocsv.MarshalBytes(long)
	}
	return gocsv.MarshalBytes(short)
}
