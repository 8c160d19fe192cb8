package bucketing_test

import (
	"math"
	"testing"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

func TestMeasuredTimesBoundTheFormula(t *testing.T) {
	perSequence := []bucketing.Term{{Feature: bucketing.Sequences, Rate: 1}}
	model := bucketing.CostModel{
		Step: bucketing.Formula{Prefill: perSequence, Decode: perSequence},
		Measured: []bucketing.Measurement{
			{Bucket: bucketing.PrefillShape(1, 128, 0), Millis: 100},
			{Bucket: bucketing.DecodeShape(4, 10), Millis: 2},
			{Bucket: bucketing.DecodeShape(8, 10), Millis: 20},
		},
	}
	unbounded := math.Inf(1)
	for shape, want := range map[bucketing.Shape]struct{ least, millis, most float64 }{
		bucketing.DecodeShape(1, 1):       {0, 1, 2},
		bucketing.DecodeShape(3, 1):       {0, 2, 2},
		bucketing.DecodeShape(4, 10):      {2, 2, 2},
		bucketing.DecodeShape(6, 10):      {2, 6, 20},
		bucketing.DecodeShape(8, 10):      {20, 20, 20},
		bucketing.DecodeShape(9, 11):      {20, 20, unbounded},
		bucketing.DecodeShape(9, 9):       {0, 9, unbounded},
		bucketing.DecodeShape(30, 10):     {20, 30, unbounded},
		bucketing.PrefillShape(1, 64, 0):  {0, 1, 100},
		bucketing.PrefillShape(2, 128, 0): {100, 100, unbounded},
	} {
		least, most := model.Bounds(shape)
		millis := model.StepMillis(shape)
		if least != want.least || millis != want.millis || most != want.most {
			t.Errorf("%v costs %g, within %g and %g; want %v", shape, millis, least, most, want)
		}
	}
}
