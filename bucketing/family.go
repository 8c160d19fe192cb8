package bucketing

// Family lists the costs by which a set's slowdown is bounded. A model that is trusted everywhere
// is its only member.
func (m *CostModel) Family() []Cost { return []Cost{m} }

// UnmeasuredCost is the model for a device that nothing was measured on.
func UnmeasuredCost(blockSize int) *CostModel {
	model := ReferenceCost(blockSize)
	model.Assumed = true
	return model
}
