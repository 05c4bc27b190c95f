package ampparity.amp;

/**
 * This is what was in an optimizer's gradients <em>before</em> they were unscaled, the worst last.
 */
enum Found {
  NOTHING,
  FINITE,
  OVERFLOW,
  /** They are finite, but the guard does not let them be unscaled and used. */
  UNSAFE;

  boolean isSkip() {
    return this == OVERFLOW || this == UNSAFE;
  }
}
