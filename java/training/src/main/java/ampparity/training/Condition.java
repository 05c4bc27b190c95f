package ampparity.training;

import java.util.Set;

/** A graph is right only if a value is one of these constants. The words for that may be null. */
record Condition(Set<Object> constants, String why) {
  /** Its message is the condition that does not hold. */
  static final class Unmet extends RuntimeException {
    private static final long serialVersionUID = 1;

    private Unmet(String condition) {
      super(condition);
    }
  }

  static Condition of(Field node, Set<Object> constants) {
    return new Condition(constants, node.get("why").isNull() ? null : node.get("why").text());
  }

  /** Returns the constant that the value equals. */
  Object meet(Object value) {
    for (Object constant : constants) {
      if (Arithmetic.same(value, constant)) {
        return constant;
      }
    }
    throw new Unmet(why != null ? why : "a value that is now " + value + " is one of " + constants);
  }
}
