package model

// Ops are the operations that a backend supplies, for one padded step. A T has a row for each
// token of the step or, after Last, for each sequence. No operation changes its operands.
type Ops[T any] interface {
	// Lookup picks a row of table for each id. A negative id picks the first.
	Lookup(table *Weight, ids T) T
	// Norm scales each row to a root mean square of one, and then by gain.
	Norm(x T, gain *Weight) T
	// Linear is x times the transpose of w.
	Linear(x T, w *Weight) T
	Add(a, b T) T
	// Gate is silu(gate) times x.
	Gate(gate, x T) T
	// Rotate turns the two halves of each head by the cosines and sines in rotations.
	Rotate(x, rotations T) T
	// Attend adds the step's keys and values to the layer's cache. Each query then attends to
	// its own sequence up to its position. Padding adds nothing, and its result is finite.
	Attend(layer int, queries, positions, keys, values T) T
	// Last keeps the row of each sequence's last real token.
	Last(x T) T
}

// Forward returns the logits that follow each sequence of a step.
func Forward[T any](o Ops[T], m *Model, tokens, positions T) T {
	x := o.Lookup(m.embeddings, tokens)
	rotations := o.Lookup(m.rotations, positions)
	for i, layer := range m.layers {
		h := o.Norm(x, layer.attentionNorm)
		keys := o.Rotate(o.Linear(h, layer.key), rotations)
		values := o.Linear(h, layer.value)
		if i == len(m.layers)-1 {
			// Every token now has its keys and values. From here on, only the last of a sequence matters.
			x = o.Last(x)
			h = o.Last(h)
			rotations = o.Last(rotations)
			positions = o.Last(positions)
		}
		queries := o.Rotate(o.Linear(h, layer.query), rotations)
		attended := o.Attend(i, queries, positions, keys, values)
		x = o.Add(x, o.Linear(attended, layer.output))

		h = o.Norm(x, layer.mlpNorm)
		gated := o.Gate(o.Linear(h, layer.gate), o.Linear(h, layer.up))
		x = o.Add(x, o.Linear(gated, layer.down))
	}
	return o.Linear(o.Norm(x, m.norm), m.head)
}
