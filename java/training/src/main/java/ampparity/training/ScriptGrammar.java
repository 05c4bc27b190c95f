package ampparity.training;

import java.util.HashSet;
import java.util.Iterator;
import java.util.List;
import java.util.Set;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * This accepts only the TorchScript that the exporter of version 1 wrote. In that, nothing is
 * called but the allowed operators and a few functions on numbers, each by its plain name. It has
 * no loops, and no variable can stand for a module or a function.
 */
final class ScriptGrammar {
  private static final Pattern DEFINITION =
      Pattern.compile(
          "def ((?:training|evaluation)_(?:(refusal)|\\d+))"
              + Pattern.quote("(w: List[Tensor], t: List[Tensor]) -> ")
              + "(str|List\\[Tensor\\]):");

  // No quote may follow a string, so TorchScript ends each where this does, and sees no """.
  private static final String STRING = "\"(?:[ !#-\\[\\]-~]++|\\\\[\"\\\\bfnrt])*+\"(?!\")";
  private static final String VARIABLE = "[vs]\\d+";
  private static final String SLOT = "t\\[\\d+\\]";
  private static final String TYPE =
      "List\\[(?:Optional\\[Tensor\\]|Tensor|int|float|bool|number)\\]";

  private static final Pattern FIXED_LINE =
      Pattern.compile(
          "  (?:t\\.append\\(t\\[0\\]\\)|return t\\[:0\\])|(?:  ){1,2}return " + STRING);
  private static final Pattern CONDITION = Pattern.compile("  if (?=not \\()");
  private static final Pattern STATEMENT =
      Pattern.compile(
          "  (?:return (?=\\[)|(?=torch\\.)|(?:%s(?:: %s)?|%s) = )"
              .formatted(VARIABLE, TYPE, SLOT));
  private static final Pattern ATOM =
      Pattern.compile(
          String.join(
              "|",
              "\\d+(?:\\.\\d+)?(?:e[+-]?\\d+)?",
              "True|False|None|len\\(t\\)|w\\[\\d+\\]",
              SLOT + "(?:\\.dtype|\\.dim\\(\\)|\\.size\\(\\d+\\))?",
              Pattern.quote("[weight.dtype for weight in w]"),
              Pattern.quote("torch.device(\"cpu\")"),
              VARIABLE,
              STRING));
  private static final Pattern PREFIX = Pattern.compile("-|not ");
  private static final Pattern INFIX =
      Pattern.compile(" ?(?:\\*\\*|//|<<|>>|[=!<>]=|[-+*/%<>&|^]) ?| (?:and|or|if|else) ");
  private static final Pattern FUNCTION =
      Pattern.compile("(?:int|float|bool|abs|min|max|sum|round|torch\\.(\\w+))\\(");
  private static final Pattern KEYWORD = Pattern.compile("[a-zA-Z]\\w*=(?!=)");

  /** TorchScript's compiler recurses for each operator and bracket, on the JVM's stack. */
  private static final int DEEPEST = 200;

  private final String line;
  private int position;

  private ScriptGrammar(String line) {
    this.line = line;
  }

  /** Returns the names of its functions, or throws at the first line that is not allowed. */
  static Set<String> functionsIn(Field source) {
    Set<String> functions = new HashSet<>();
    Iterator<String> lines = List.of(source.text().split("\n", 0)).iterator();
    for (int number = 1; lines.hasNext(); number++) {
      String line = lines.next();
      Matcher definition = DEFINITION.matcher(line);
      boolean isAllowed =
          definition.matches()
              ? (definition.group(2) != null) == definition.group(3).equals("str")
                  && functions.add(definition.group(1))
              : !functions.isEmpty() && new ScriptGrammar(line).isStatement();
      if (!isAllowed) {
        throw source.invalid(
            "has what is not allowed in line %d: %s"
                .formatted(number, Field.shortened(line.strip())));
      }
    }
    return functions;
  }

  private boolean isStatement() {
    if (FIXED_LINE.matcher(line).matches()) {
      return true;
    }
    boolean isRead =
        take(CONDITION) != null
            ? expression(0) && take(":")
            : take(STATEMENT) != null && expression(0);
    return isRead && position == line.length();
  }

  private boolean expression(int outerDepth) {
    int depth = outerDepth;
    do {
      while (take(PREFIX) != null) {
        depth++;
      }
      if (++depth > DEEPEST || !operand(depth)) {
        return false;
      }
      if (take("[") && !(expression(depth) && take("]"))) {
        return false;
      }
    } while (take(INFIX) != null);
    return true;
  }

  private boolean operand(int depth) {
    if (take(ATOM) != null) {
      return true;
    } else if (take("(")) {
      return expression(depth) && take(")");
    } else if (take("[")) {
      return items("]", depth);
    }
    Matcher function = take(FUNCTION);
    return function != null && isAllowed(function.group(1)) && items(")", depth);
  }

  /** The exporter wrote sym_size as size, and so on. Null is a function on numbers. */
  private static boolean isAllowed(String operator) {
    return operator == null
        || AtenOperator.ALLOWED.contains(operator)
        || AtenOperator.ALLOWED.contains("sym_" + operator);
  }

  private boolean items(String end, int depth) {
    if (take(end)) {
      return true;
    }
    do {
      if (end.equals(")")) {
        take(KEYWORD);
      }
      if (!expression(depth)) {
        return false;
      }
    } while (take(", "));
    return take(end);
  }

  private boolean take(String text) {
    boolean isNext = line.startsWith(text, position);
    position += isNext ? text.length() : 0;
    return isNext;
  }

  /** Returns null if something else is next. */
  private Matcher take(Pattern pattern) {
    Matcher next = pattern.matcher(line).region(position, line.length());
    if (!next.lookingAt()) {
      return null;
    }
    position = next.end();
    return next;
  }
}
