package ampparity.amp;

/** What was in an optimizer's gradients before they were unscaled, from harmless to worst. */
enum Found {
  NOTHING,
  FINITE,
  OVERFLOW
}
