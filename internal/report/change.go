package report

import (
	"cmp"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func changeSection(before, after judged) section {
	difference := bucketing.Diff(before.File.Buckets, after.File.Buckets)
	s := section{
		Title: "What changed",
		Cards: []card{before.bucketCard("removed", difference.Removed), after.bucketCard("added", difference.Added)},
	}
	if changes := before.File.Changes(after.File); changes != nil {
		list := &table{Head: []string{"setting", "before", "after"}, Prose: true}
		for _, change := range changes {
			list.add(change.Name, change.Before, change.After)
		}
		s.Cards = append(s.Cards, card{Title: "Settings", Wide: true, Table: list})
	}
	return s
}

// bucketCard lists some buckets of the set, with their traffic if that is known.
func (j judged) bucketCard(fate string, buckets bucketing.Set) card {
	c := card{Title: whole(len(buckets)) + " " + fate}
	if len(buckets) == 0 {
		return c
	}
	if j.usage == nil {
		c.Table = &table{Head: []string{"bucket"}}
		for _, bucket := range buckets {
			c.Table.add(bucket.String())
		}
		c.Table.fold()
		return c
	}

	loads := make([]bucketing.BucketLoad, len(buckets))
	for i, bucket := range buckets {
		loads[i] = bucketing.BucketLoad{Bucket: bucket, Steps: j.verdict.StepsIn(bucket)}
	}
	slices.SortStableFunc(loads, func(a, b bucketing.BucketLoad) int { return cmp.Compare(b.Steps, a.Steps) })
	c.Note = "the busiest first"
	c.Table = &table{Head: []string{"bucket", "steps", "of all steps"}}
	for _, load := range loads {
		c.Table.add(load.Bucket.String(), whole(load.Steps), percent(share(load.Steps, j.verdict.Steps)))
	}
	c.Table.fold()
	return c
}
